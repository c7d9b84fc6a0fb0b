// The slowest requests, and the waterfall of one.

let chosen = null;
let listed = null;
const identity = ({ record }) => `${record.id} ${record.time}`;

function track(parts, total) {
  const share = (ms) => `${(100 * ms) / (total || 1)}%`;
  const bars = parts.map((part) =>
    make("i", {
      className: part.batching ? "batching" : "",
      style: { left: share(part.start_ms), width: share(part.ms) },
    }),
  );
  return make("span", { className: "track" }, ...bars);
}

const time = (ms) => make("span", { className: "time" }, duration(ms));

function showSlowest(data) {
  const identities = data.slowest.map(identity).join();
  if (identities === listed) return; // or a click or the focus would be lost
  listed = identities;
  const rows = data.slowest.map((explanation) => {
    const { record, waterfall, verdict } = explanation;
    const colour = workloadColour(data.workloads.findIndex(({ name }) => name === record.workload));
    const main = waterfall.find(({ cause }) => cause === verdict.cause)?.label ?? "";
    return make(
      "button",
      { className: "request", value: identity(explanation), onclick: () => showWaterfall(explanation) },
      make("span", { title: record.id }, swatch(colour), record.id),
      track(waterfall, data.slowest[0].record.total_ms),
      make("span", { className: "note" }, record.status === "ok" ? main : `${main} (${record.status})`),
      time(record.total_ms),
    );
  });
  $("slowest").replaceChildren(...(rows.length ? rows : [make("p", { className: "note" }, "None yet.")]));
  markChosen();
}

function markChosen() {
  for (const row of $("slowest").children) row.ariaCurrent = row.value === chosen;
}

function showWaterfall(explanation) {
  const { record, waterfall, verdict } = explanation;
  chosen = identity(explanation);
  markChosen();
  const facts = [record.id, record.workload, new Date(record.time * 1000).toLocaleTimeString()];
  if (record.timings) facts.push(`${whole(record.prompt_tokens)} tokens in, ${whole(record.completion_tokens)} out`);
  const parts = waterfall.map((part) =>
    make("div", { className: "part" }, make("span", {}, part.label), track([part], record.total_ms), time(part.ms)),
  );
  const key = (name, label) => make("span", {}, swatch(`var(--${name})`), label);
  $("waterfall").replaceChildren(
    make("p", { className: "note" }, facts.filter(Boolean).join(" · ")),
    ...parts,
    make("p", { className: "legend" }, key("batching", "batching"), key("accent", "everything else")),
    make("p", { className: "verdict" }, verdict.sentence),
    make("p", { className: "note" }, verdict.setting),
  );
}

async function findRequest(id) {
  try {
    showWaterfall(await (await call(`v1/requests/${encodeURIComponent(id)}`)).json());
  } catch (error) {
    $("waterfall").replaceChildren(make("p", { className: "error" }, error.message));
  }
}

$("find").onsubmit = (event) => {
  event.preventDefault();
  findRequest($("find-id").value.trim());
};

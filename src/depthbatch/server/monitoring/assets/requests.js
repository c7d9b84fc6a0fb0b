// The slowest requests, those that were not ok, and the waterfall of one.

let chosen = null;
let finding = null;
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

function requestButton(explanation, ...children) {
  const button = make("button", { className: "request", value: identity(explanation) }, ...children);
  button.onclick = () => showWaterfall(explanation);
  return button;
}

// Rows that have not changed are left alone, or a click or the focus would be lost.
function showRows(list, rows, ifNone = "None lately.") {
  const fresh = make("div", {}, ...(rows.length ? rows : [note(ifNone)]));
  markChosen(fresh);
  if (fresh.innerHTML !== list.innerHTML) list.replaceChildren(...fresh.children);
}

function markChosen(parent) {
  for (const row of parent.querySelectorAll(".request")) row.ariaCurrent = row.value === chosen;
}

function showRequests({ slowest, errors, workloads }) {
  const slowRows = slowest.map((explanation) => {
    const { record, waterfall, verdict } = explanation;
    const colour = workloadColour(workloads.findIndex(({ name }) => name === record.workload));
    const main = waterfall.find(({ cause }) => cause === verdict.cause)?.label;
    return requestButton(
      explanation,
      make("span", { title: record.id }, swatch(colour), record.id),
      track(waterfall, slowest[0].record.total_ms),
      make("span", { className: "note" }, [record.status !== "ok" && record.status, main].filter(Boolean).join(": ")),
      time(record.total_ms),
    );
  });
  const errorRows = errors.map(({ reason, count, latest }) =>
    requestButton(
      latest,
      make("span", {}, reason),
      make("span", { className: "note" }, latest.record.error ?? ""),
      make("span", { className: "time" }, whole(count)),
    ),
  );
  showRows($("slowest"), slowRows);
  showRows($("errors"), errorRows);
}

function showWaterfall(explanation) {
  const { record, waterfall, verdict } = explanation;
  chosen = identity(explanation);
  finding?.abort();
  markChosen(document);
  const facts = [record.id, record.model, record.workload, moment(record.time * 1000)];
  if (record.timings) facts.push(`${whole(record.prompt_tokens)} tokens in, ${whole(record.completion_tokens)} out`);
  const parts = waterfall.map((part) =>
    make("div", { className: "part" }, make("span", {}, part.label), track([part], record.total_ms), time(part.ms)),
  );
  const key = (name, label) => make("span", {}, swatch(`var(--${name})`), label);
  $("waterfall").replaceChildren(
    ...(explanation.open ? [note(`${explanation.open} This is another use of its id:`)] : []),
    note(facts.filter(Boolean).join(" · ")),
    ...parts,
    make("p", { className: "legend", hidden: !parts.length }, key("batching", "batching"), key("accent", "everything else")),
    make("p", { className: "verdict" }, verdict.sentence),
    note(verdict.setting),
    ...explanation.targets.map(({ sentence, setting }) => note(`${sentence} ${setting}`)),
  );
}

// A request that has not ended is followed until it has.
async function findRequest(id) {
  finding?.abort();
  finding = new AbortController();
  const signal = AbortSignal.any([session.signal, finding.signal]);
  try {
    showWaterfall(await (await call(`v1/requests/${encodeURIComponent(id)}`, { signal })).json());
  } catch (error) {
    if (signal.aborted) return;
    const isOpen = error.code === "request_not_ended";
    $("waterfall").replaceChildren(make("p", { className: isOpen ? "" : "error" }, error.message));
    if (isOpen) setTimeout(() => signal.aborted || findRequest(id), 1000);
  }
}

$("find").onsubmit = (event) => {
  event.preventDefault();
  findRequest($("find-id").value.trim());
};

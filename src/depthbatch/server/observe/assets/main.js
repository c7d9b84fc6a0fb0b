// Asks the server how it is once a second, and shows it.

let latest = null;
let setUpFor = null;
let colourBy = "workload";
let paused = false;

function showTiles({ pulse, cache, ...data }) {
  const rates = pulse.tokens_per_s;
  $("rate").textContent = whole(rates.at(-1) ?? 0);
  drawTrend($("rate-chart"), rates, Math.max(1, ...rates));
  $("running").textContent = whole(data.running);
  $("waiting").textContent = `of ${whole(data.places)} places, ${whole(data.waiting)} waiting`;
  $("idle").textContent = percent(pulse.idle.at(-1) ?? 1);
  drawTrend($("idle-chart"), pulse.idle, 1);
  const share = (count) => percent(count / Math.max(1, cache.bytes));
  $("cache").textContent = $("cache-used").style.width = share(cache.used_bytes);
  $("cache-kept").style.width = share(cache.resident_bytes);
  $("cache-size").textContent = `${bytes(cache.used_bytes)} of ${bytes(cache.bytes)}`;
  $("hits").textContent = percent(cache.hit_share);
}

function showWorkloads(data) {
  const spread = (ranks) => (ranks ? Object.values(ranks).map(duration).join(" · ") : "–");
  const rows = data.workloads.map((each, i) => {
    const counts = [each.running, each.waiting, each.ended, each.not_ok].map(whole);
    const times = [each.wait_ms, each.ttft_ms, each.token_ms, each.total_ms].map(spread);
    const cells = [...counts, ...times, each.mean_depth?.toFixed(1) ?? "–"].map((text) => make("td", {}, text));
    return make("tr", {}, make("td", {}, swatch(workloadColour(i)), each.name), ...cells);
  });
  $("workloads").replaceChildren(...rows);
  $("recent-note").textContent = `from the last ${whole(data.recent)} requests to end, within ${data.recent_seconds / 60} minutes`;
}

// What changes only when the server restarts.
function setUp(data) {
  const names = data.workloads.map(({ name }) => name);
  const about = `${data.model} · policy ${data.policy}`;
  const settings = JSON.stringify([about, names, data.max_depth]);
  if (settings === setUpFor) return;
  setUpFor = settings;
  $("about").textContent = about;
  for (const list of [$("filter"), $("workload")]) {
    list.replaceChildren(list.firstChild, ...names.map((name) => new Option(name, name)));
  }
  setUpTrial(data);
}

function show() {
  if (!latest) return;
  setUp(latest);
  showTiles(latest);
  drawBatch(latest, colourBy);
  showWorkloads(latest);
  showSlowest(latest);
}

function setState(text, className = "") {
  Object.assign($("state"), { textContent: text, className });
}

function askForKey(ask) {
  $("login").hidden = !ask;
  document.querySelector("main").hidden = $("pause").hidden = ask;
}

async function refresh() {
  try {
    const path = `dashboard/data?${new URLSearchParams({ workload: $("filter").value })}`;
    latest = await (await call(path, { signal: AbortSignal.timeout(5000) })).json();
  } catch (error) {
    if (error.status !== 401) return setState(error.status ? error.message : "No answer from the server", "error");
    askForKey(true);
    setState("Locked");
    $("login-error").textContent = apiKey ? "That key is wrong." : "";
    return;
  }
  askForKey(false);
  if (latest.failure) setState(latest.failure, "error");
  else setState(paused ? "Paused" : "Live", paused ? "" : "live");
  show();
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  $("key").value = "";
  sessionStorage.setItem("depthbatch-key", apiKey);
  refresh();
};
$("pause").onclick = () => {
  $("pause").ariaPressed = paused = !paused;
  if (paused) setState("Paused");
};
for (const button of $("colour").children) {
  button.onclick = () => {
    colourBy = button.value;
    for (const each of $("colour").children) each.ariaPressed = each === button;
    show();
  };
}
$("filter").onchange = refresh;
onresize = show;

for (;;) {
  if (!paused && !document.hidden && $("login").hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}

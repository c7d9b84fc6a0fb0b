// Asks the server how it is once a second, and shows it.

let latest = null;
let latestAt = null;
let setUpFor = null;
let colourBy = "workload";
let paused = false;

function showTiles({ throughput, cache, ...data }) {
  const rates = throughput.tokens_per_s;
  $("rate").textContent = whole(rates.at(-1) ?? 0);
  drawTrend($("rate-chart"), rates, Math.max(1, ...rates));
  $("running").textContent = whole(data.running);
  $("waiting").textContent = `of ${whole(data.seats)} seats, ${whole(data.waiting)} waiting`;
  $("idle").textContent = percent(throughput.idle.at(-1) ?? 1);
  drawTrend($("idle-chart"), throughput.idle, 1);
  const share = (count) => percent(count / Math.max(1, cache.bytes));
  $("cache").textContent = $("cache-used").style.width = share(cache.used_bytes);
  $("cache-kept").style.width = share(cache.resident_bytes);
  $("cache-size").textContent = `${bytes(cache.used_bytes)} of ${bytes(cache.bytes)}`;
  $("hits").textContent = percent(cache.hit_share);
}

const spread = (ranks) => (ranks ? Object.values(ranks).map(duration).join(" · ") : "–");

function showModels({ models }) {
  const rows = models.map((each) => {
    const counts = [each.running, each.waiting, each.ended, each.not_ok].map(whole);
    const cells = [each.name, each.task, ...counts, spread(each.wait_ms), spread(each.total_ms)];
    return make("tr", {}, ...cells.map((text) => make("td", {}, text)));
  });
  $("models").replaceChildren(...rows);
  $("models-card").hidden = models.length < 2;
  $("prompt-card").hidden = !models.some(({ task }) => task === "generate");
}

function showWorkloads(data) {
  const rows = data.workloads.map((each, i) => {
    const counts = [each.running, each.waiting, each.ended, each.not_ok].map(whole);
    const times = [each.wait_ms, each.ttft_ms, each.token_ms, each.total_ms].map(spread);
    const cells = [...counts, ...times, each.mean_depth?.toFixed(1) ?? "–"].map((text) => make("td", {}, text));
    return make("tr", {}, make("td", {}, swatch(workloadColour(i)), each.name), ...cells);
  });
  $("workloads").replaceChildren(...rows);
  const targets = data.workloads.flatMap(({ name, targets }, i) =>
    targets.map(({ sentence }) => note(swatch(workloadColour(i)), `${name}: ${sentence}`)),
  );
  $("targets").replaceChildren(...targets);
  $("recent-note").textContent = `from the last ${whole(data.recent)} requests to end, within ${data.recent_seconds / 60} minutes`;
}

// What changes only when the server restarts, or reloads its workloads.
function setUp(data) {
  const names = data.workloads.map(({ name }) => name);
  const settings = JSON.stringify([data.started, names]);
  if (settings === setUpFor) return;
  setUpFor = settings;
  $("about").textContent = `${data.model} · policy ${data.policy}`;
  $("started").textContent = `up since ${moment(data.started * 1000)}`;
  for (const list of [$("filter"), $("workload")]) {
    list.replaceChildren(list.firstChild, ...names.map((name) => new Option(name, name)));
  }
  $("exit").hidden = !data.can_exit_early;
  if (!data.can_exit_early) $("threshold").value = "";
  $("depth-legend").replaceChildren(...loopLegend(data.max_depth, (loop) => `depth ${loop}`));
}

function show() {
  if (!latest) return;
  setUp(latest);
  showTiles(latest);
  drawBatch(latest, colourBy);
  showWorkloads(latest);
  showModels(latest);
  showKeys(latest.keys);
  showRequests(latest);
}

// Figures that are not live are dimmed, and say how old they are.
function setState(text, className = "") {
  const isStale = latest !== null && className !== "live";
  Object.assign($("state"), { textContent: text, className });
  $("stale").textContent = isStale ? `Not live. These figures are from ${moment(latestAt)}.` : "";
  document.body.classList.toggle("stale", isStale);
}

// Drops all that came from the server, and every reply that is still on its way.
function forget() {
  session.abort();
  session = new AbortController();
  latest = setUpFor = chosen = null;
  for (const node of document.querySelectorAll("[data-forget]")) node.replaceChildren();
}

function useKey(key) {
  forget();
  for (const form of document.forms) form.reset();
  apiKey = key;
  if (key) sessionStorage.setItem("depthbatch-key", key);
  else sessionStorage.removeItem("depthbatch-key");
}

function askForKey(problem) {
  useKey(null);
  $("login").hidden = false;
  $("login-error").textContent = problem;
  document.querySelector("main").hidden = $("pause").hidden = $("sign-out").hidden = true;
  setState("Locked");
}

async function refresh() {
  const { signal } = session;
  let data;
  try {
    const options = { signal: AbortSignal.any([signal, AbortSignal.timeout(3000)]) };
    const get = async (path) => (await call(path, options)).json();
    data = await get(`dashboard/data?${new URLSearchParams({ workload: $("filter").value })}`);
    data.keys = (await get("v1/keys")).data; // apart, since with replicas only the front knows them
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return askForKey(apiKey ? "That key is wrong." : "");
    if (error.code === "replica_not_found") return location.replace("../../dashboard");
    return setState(error.status ? error.message : "No answer from the server", "error");
  }
  if (latest && latest.started !== data.started) forget(); // the server has restarted
  [latest, latestAt] = [data, Date.now()];
  $("login").hidden = true;
  document.querySelector("main").hidden = $("pause").hidden = false;
  $("sign-out").hidden = !apiKey;
  if (data.failure) setState(data.failure, "error");
  else setState(paused ? "Paused" : "Live", paused ? "" : "live");
  show();
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value.trim());
  refresh();
};
$("sign-out").onclick = () => askForKey("");
$("pause").onclick = () => {
  $("pause").ariaPressed = paused = !paused;
  if (paused) setState("Paused");
  else refresh();
};
document.onvisibilitychange = () => {
  if (document.hidden && $("login").hidden) setState("Paused"); // a hidden tab asks for nothing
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

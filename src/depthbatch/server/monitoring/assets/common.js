// The page's scripts are joined into one, in the order that dashboard.py lists.
// Text only ever enters the page as text nodes, and the page's policy refuses any other way.

const $ = (id) => document.getElementById(id);

function make(tag, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const node = Object.assign(document.createElement(tag), rest);
  Object.assign(node.style, style);
  node.append(...children);
  return node;
}

const whole = (number) => Math.round(number).toLocaleString("en");
const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);

const moment = (ms) => new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
const note = (...children) => make("p", { className: "note" }, ...children);

function duration(ms) {
  if (ms >= 999.5) return `${(ms / 1000).toFixed(1)} s`;
  return `${ms.toFixed(ms >= 9.95 ? 0 : 1)} ms`;
}

function bytes(count) {
  return count >= 2 ** 30 ? `${(count / 2 ** 30).toFixed(1)} GiB` : `${whole(count / 2 ** 20)} MiB`;
}

const WORKLOAD_COLOURS = ["#7c5ce6", "#17a398", "#e0568f", "#8aa526", "#38a9dc", "#a8744f"];
const workloadColour = (index) => WORKLOAD_COLOURS[index % WORKLOAD_COLOURS.length] ?? "#8890a0";

const howDeep = (loop, depth) => (depth > 1 ? (loop - 1) / (depth - 1) : 0);

// Pale to dark, so that lightness carries it for those who see few hues.
function loopColour(loop, depth) {
  const part = howDeep(loop, depth);
  return `hsl(${52 - 80 * part} ${95 - 35 * part}% ${80 - 42 * part ** 2.6}%)`;
}

const swatch = (background) => make("i", { className: "swatch", style: { background } });

function loopLegend(depth, label) {
  const count = Math.min(depth, 6);
  return Array.from({ length: count }, (_, i) => {
    const loop = 1 + Math.round((i * (depth - 1)) / Math.max(1, count - 1));
    return make("span", {}, swatch(loopColour(loop, depth)), label(loop));
  });
}

let apiKey = sessionStorage.getItem("depthbatch-key");
let session = new AbortController(); // aborted when the key changes, so that no late reply is shown

// Paths are relative, so that the page works under a proxy's prefix.
async function call(path, options) {
  const headers = { "content-type": "application/json" };
  if (apiKey) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `status ${response.status}`);
  throw Object.assign(error, { status: response.status, code: body?.error?.code });
}

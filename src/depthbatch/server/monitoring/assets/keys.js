// What each API key has used, and the requests that it has open.

const LISTED_OPEN = 10; // the oldest

function showKeys(keys) {
  $("keys-card").hidden = !keys.some(({ name }) => name); // a server with no keys has one, with no name
  const rows = keys.map(({ name, admin, open, usage, limits }) => {
    const counts = [open, usage.requests, usage.rate_limited, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens];
    const most = [limits.requests_per_minute, limits.tokens_per_minute, limits.max_concurrent_requests];
    const cells = [admin ? `${name} (admin)` : name, ...counts.map(whole), most.map((n) => (n ? whole(n) : "–")).join(" · ")];
    return make("tr", {}, ...cells.map((text) => make("td", {}, text)));
  });
  $("keys").replaceChildren(...rows);
  const open = keys.flatMap((key) => key.open_requests.map((request) => ({ key, ...request })));
  open.sort((a, b) => a.time - b.time);
  showRows($("open"), open.slice(0, LISTED_OPEN).map(openRow), "None now.");
}

function openRow({ key, id, route, time }) {
  const cancel = make("button", { type: "button", hidden: !key.may_cancel, ariaLabel: `Cancel ${id}` }, "Cancel");
  cancel.onclick = async () => {
    const path = `v1/requests/${encodeURIComponent(id)}/cancel?${new URLSearchParams({ key: key.name })}`;
    $("cancel-error").textContent = await call(path, { method: "POST" }).then(() => "", (error) => error.message);
  };
  const facts = make("span", { className: "note" }, [key.name, route, `since ${moment(time * 1000)}`].join(" · "));
  return make("div", { className: "controls" }, make("span", {}, id), facts, cancel);
}

// The box that sends a prompt, and shades each token by its depth.

let sending = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the stream was cut short");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice(6));
    }
  }
}

// A chunk may hold several tokens, and only its logprobs say where each begins.
function tokenBytes({ logprobs }) {
  if (logprobs?.content) return logprobs.content.map((token) => Uint8Array.from(token.bytes ?? []));
  return (logprobs?.tokens ?? []).map((token) =>
    /^bytes:(\\x..)+$/.test(token)
      ? Uint8Array.from(token.split("\\x").slice(1), (hex) => parseInt(hex, 16))
      : new TextEncoder().encode(token),
  );
}

function promptRequest() {
  const prompt = $("prompt").value;
  const body = { stream: true, return_token_ids: true, max_tokens: $("max-tokens").valueAsNumber };
  if ($("workload").value) body.workload = $("workload").value;
  if ($("threshold").value) body.exit_threshold = $("threshold").valueAsNumber;
  return $("route").value === "chat"
    ? ["v1/chat/completions", { ...body, messages: [{ role: "user", content: prompt }], logprobs: true }]
    : ["v1/completions", { ...body, prompt, logprobs: 0 }];
}

async function sendPrompt({ max_depth: depth, special_tokens: special }, signal) {
  const [path, body] = promptRequest();
  const decoder = new TextDecoder();
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  for await (const chunk of events(response)) {
    signal.throwIfAborted();
    if (chunk.error) throw new Error(chunk.error.message);
    const [choice] = chunk.choices;
    tokenBytes(choice ?? {}).forEach((token, i, all) => {
      // The reply's text leaves these out too, but its logprobs do not.
      const endsReply = choice.finish_reason === "stop" && i === all.length - 1;
      const text = endsReply || special.includes(choice.token_ids?.[i]) ? "" : decoder.decode(token, { stream: true });
      const loops = choice.depths[i];
      const style = { background: loopColour(loops, depth), color: howDeep(loops, depth) > 0.75 ? "#fff" : "#111" };
      $("answer").append(make("span", { title: `Depth ${loops}`, style }, text));
    });
    if (chunk.timings) {
      const { ttft_ms: first, total_ms: total, mean_depth: mean } = chunk.timings;
      $("answer-note").replaceChildren(
        `First token in ${duration(first)}, all in ${duration(total)}, at a mean depth of ${mean.toFixed(1)}. `,
        make("button", { type: "button", onclick: () => findRequest(chunk.id) }, "Explain"),
      );
    }
  }
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  if (sending) return sending.abort();
  sending = new AbortController();
  const { signal } = session;
  $("send").textContent = "Stop";
  $("answer").textContent = $("answer-note").textContent = "";
  try {
    await sendPrompt(latest, AbortSignal.any([signal, sending.signal]));
  } catch (error) {
    const why = sending.signal.aborted ? "Stopped." : make("span", { className: "error" }, error.message);
    if (!signal.aborted) $("answer-note").replaceChildren(why);
  }
  sending = null;
  $("send").textContent = "Send";
};

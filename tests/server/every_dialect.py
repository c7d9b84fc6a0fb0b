"""One conversation, as each dialect asks for it."""

import json

ROUTES = "chat/completions", "responses", "messages"


def asking(route, text="Hi", tokens=2, **fields):
    messages = [{"role": "user", "content": text}]
    if route == "responses":
        return {"input": messages, "max_output_tokens": tokens, **fields}
    return {"messages": messages, "max_tokens": tokens, **fields}


def ending(reply):
    """The object that says how a reply ended, whole or streamed."""
    assert reply.status_code == 200, reply.text
    lines = [line for line in reply.text.splitlines() if line.startswith("data: {")]
    bodies = [json.loads(line.removeprefix("data: ")) for line in lines] or [reply.json()]
    [last] = [each for body in bodies if "timings" in (each := body.get("response", body))]
    return last | last["choices"][0] if "choices" in last else last

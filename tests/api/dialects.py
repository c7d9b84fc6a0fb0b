"""Holds replies and events to the official packages' types."""

import json

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.running import wait_for

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["city"],
}
# No small model thinks or calls tools on cue. Given the template variable `script`, a grammar makes
# this one say that text, and everything after the engine takes it for the model's own choice.
# The variable `grammar` reaches the engine unchecked.
SCRIPTING = """
import dataclasses, json, re
from depthbatch.frontend.intake import Intake

def prepare(self, prompts, *others, prepare=Intake.prepare):
    groups = prepare(self, prompts, *others)
    variables = getattr(prompts[0][0], "variables", {})
    if script := variables.get("script"):
        parts = filter(None, re.split("(</?(?:think|tool_call)>)", script))
        rule = " ".join(part if part[0] == "<" else json.dumps(part) for part in parts)
        variables = {"grammar": f"start: {rule}"}
    if grammar := variables.get("grammar"):
        for choice in groups[0]:
            choice.request = dataclasses.replace(choice.request, grammar=grammar)
    return groups

Intake.prepare = prepare"""
_RESPONSE_EVENT, _MESSAGE_EVENT = map(TypeAdapter, (ResponseStreamEvent, RawMessageStreamEvent))


def call_text(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


SCRIPT = "\n".join(
    [
        "<think>\nTwo cities.\n</think>\n\nLet me look.",
        call_text("weather", city="Zürich"),
        call_text("weather", city="Oslo"),
    ]
)


def saying(script):
    return {"chat_template_kwargs": {"script": script}}


def record_of(server, id):
    return wait_for(lambda: server.http.get(f"/v1/requests/{id}").json().get("record"), 30)


def events_of(reply):
    assert reply.headers["content-type"] == "text/event-stream", reply.text
    events = []
    for block in reply.text.split("\n\n")[:-1]:
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def response_events(reply, start=0):
    events = events_of(reply)
    assert [event["sequence_number"] for event in events] == [*range(start, start + len(events))]
    for event in events:
        _RESPONSE_EVENT.validate_python(event)
    return events


def response_of(reply):
    assert reply.status_code == 200, reply.text
    Response.model_validate(reply.json())
    return reply.json()


def message_events(reply):
    events = events_of(reply)
    for event in events:
        (TypeAdapter(ErrorResponse) if "error" in event else _MESSAGE_EVENT).validate_python(event)
    return events


def message_of(reply):
    assert reply.status_code == 200, reply.text
    Message.model_validate(reply.json())
    return reply.json()

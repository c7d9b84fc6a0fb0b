"""What a JSON schema costs its own request, and what compiling a large one costs the others.

python benchmarks/schemas.py [MODEL [ROUNDS]]
"""

import itertools
import statistics
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from serving import serving

TOKENS = 48
MESSAGES = [{"role": "user", "content": "List thirty people as JSON."}]


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


PERSON = record(
    name={"type": "string"},
    age={"type": "integer", "minimum": 0, "maximum": 120},
    role={"enum": ["writer", "editor", "reader"]},
    about={"type": "string", "maxLength": 80},
)
PEOPLE = {"type": "array", "items": PERSON, "minItems": 30}  # so that no reply ends early


def large_schema():
    """Near the limit on size, and new each time."""
    fields = {
        f"f{i}": {"type": "number", "minimum": -i - 0.25, "maximum": 1000 * i + 0.75}
        for i in range(3000)
    }
    return record(**fields, **{uuid.uuid4().hex: {"type": "null"}})


def ask(client, schema, **settings):
    if schema:
        settings["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    # Not the typed method, whose own work on a large schema would be most of what is measured.
    body = {"messages": MESSAGES, "ignore_eos": not schema, "temperature": 0.7, **settings}
    return client.post("/chat/completions", body=body, cast_to=object)


def tokens_a_second(client, schema, streams):
    began = time.monotonic()
    with ThreadPoolExecutor(streams) as pool:
        replies = pool.map(lambda i: ask(client, schema, max_tokens=TOKENS, seed=i), range(streams))
        assert {reply["usage"]["completion_tokens"] for reply in replies} == {TOKENS}
    return streams * TOKENS / (time.monotonic() - began)


def throughput(client, streams, rounds):
    rates = {"free": [], "schema": []}
    for round in range(rounds):
        for name in sorted(rates, reverse=round % 2):
            schema = PEOPLE if name == "schema" else None
            rates[name].append(tokens_a_second(client, schema, streams))
    ratios = [held / free for free, held in zip(*rates.values(), strict=True)]
    print(
        f"{streams:2} streams: {statistics.median(rates['free']):.0f} tokens/s free; with a schema"
        f" {statistics.median(ratios):.3f}× ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def beside(client, name, work):
    """Prints the gaps between a stream's chunks while `work` runs."""
    settings = {"model": "", "messages": MESSAGES, "extra_body": {"ignore_eos": True}}
    with (
        client.chat.completions.create(stream=True, **settings) as stream,
        ThreadPoolExecutor() as pool,
    ):
        next(stream)
        times, future = [time.monotonic()], pool.submit(work)
        for _ in stream:
            times.append(time.monotonic())
            if future.done():
                break
        assert future.done(), "the stream ended first"
    try:
        future.result()
    except openai.BadRequestError as error:  # a busy machine can pass the limit on compile time
        print(f"{name} was refused: {error.message}")
    gaps = [1000 * (after - before) for before, after in itertools.pairwise(times)]
    print(
        f"{name:26} took {times[-1] - times[0]:5.2f} s; a stream's gaps:"
        f" median {statistics.median(gaps):.0f} ms, longest {max(gaps):.0f} ms"
    )


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", rounds="6"):
    with tempfile.TemporaryDirectory() as folder, serving(model, Path(folder)) as (client, _):
        ask(client, None, max_tokens=4)
        beside(client, "the server's first schema", lambda: ask(client, PEOPLE, max_tokens=8))
        for _ in range(2):
            beside(client, "nothing", lambda: time.sleep(1.5))
            beside(client, "a large schema", lambda: ask(client, large_schema(), max_tokens=8))
        for streams in 1, 16:
            throughput(client, streams, int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The soak's requests. Each follows from its number, so it can be sent again alone."""

import random

from replies import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Json

ROUTES = COMPLETIONS, CHAT, RESPONSES, MESSAGES
# Long enough for the prefix cache to keep a recurrent layer's state.
_OPENINGS = [f" {word}" * 80 for word in ("a", "in", "the", "to")]
_ASKS_FOR_DETAILS: dict[str, Json] = {
    COMPLETIONS: {"return_token_ids": True, "logprobs": 0},
    CHAT: {"return_token_ids": True, "logprobs": True},
    RESPONSES: {"include": ["message.output_text.logprobs"]},
    MESSAGES: {},
}


def length_field(route: str) -> str:
    return "max_output_tokens" if route == RESPONSES else "max_tokens"


def make_request(number: int, has_exits: bool) -> tuple[str, Json]:
    """A route and a body. No two are alike."""
    rng, route = random.Random(number), ROUTES[number % len(ROUTES)]
    text = f"{rng.choice(_OPENINGS) if rng.random() < 0.1 else ''} {number}"
    body = {"seed": number, "temperature": 1} | _ASKS_FOR_DETAILS[route]
    body[length_field(route)] = rng.choices([1, 4, 40], [40, 57, 3])[0]
    if route == COMPLETIONS:
        body["prompt"] = text
    else:
        body["input" if route == RESPONSES else "messages"] = [{"role": "user", "content": text}]
    stops = {"stop_sequences" if route == MESSAGES else "stop": [str(number), "e"]}
    extras: list[tuple[float, Json]] = [
        (0.5 * has_exits, {"exit_threshold": 0.4}),
        (0.2, {"workload": "background"}),
        (0.1, {"presence_penalty": 1.5} | stops),
        # It repeats itself, so lookups find drafts.
        (0.04, {"logit_bias": {"70": 50, "71": 50}, length_field(route): 40}),
        (0.05 * (route in (COMPLETIONS, CHAT)), {"n": 2}),
        (0.002, _format(route, {"type": "integer", "minimum": number})),
    ]
    for share, extra in extras:
        body |= extra if rng.random() < share else {}
    return route, body


def spoilers(route: str, name: str) -> list[Json]:
    """Each of these gets a request refused."""
    return [
        {"temperature": float("nan")},
        {"logit_bias": {"999999": 1}},
        {length_field(route): 10**6},
        {"stop_sequences" if route == MESSAGES else "stop": ["\ud83d"]},
        {"depth": 99},
        {"workload": name},
        {"model": name},
    ]


def _format(route: str, schema: Json) -> Json:
    own = {"type": "json_schema", "schema": schema}
    if route == RESPONSES:
        return {"text": {"format": own | {"name": "number"}}}
    if route == MESSAGES:
        return {"output_config": {"format": own}}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

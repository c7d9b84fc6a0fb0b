"""What the frontend gives back. `LLM` and every dialect make their replies from these alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from depthbatch.core.results import CompletionOutput, TokenLogprob, ToolCall
from depthbatch.core.timings import Timings


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Tokens:
    logprobs: list[TokenLogprob] | None
    ids: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class End:
    reason: str
    error: str | None = None
    exit_threshold: float | None = None  # only if overload moved it
    depth: int | None = None  # likewise

    @property
    def moved_by_overload(self) -> dict[str, float]:
        """The fields that a request must send to get this answer again."""
        moved = {"exit_threshold": self.exit_threshold, "depth": self.depth}
        return {name: value for name, value in moved.items() if value is not None}


Event = Text | Reasoning | ToolCall | Tokens | End


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


@dataclass(frozen=True)
class Update:
    """What is new of a request since it was last read."""

    events: dict[int, list[Event]]  # by the index of each choice that has any
    usage: Usage  # so far
    timings: Timings | None  # in the last update only


def gather(index: int, events: Iterable[Event]) -> CompletionOutput:
    """Join a choice's events, all or some, into all fields but `text`."""
    output = CompletionOutput(index)
    content, reasoning = [], []
    calls: dict[int, list[ToolCall]] = {}
    for event in events:
        match event:
            case Text(text):
                content.append(text)
            case Reasoning(text):
                reasoning.append(text)
            case ToolCall():
                calls.setdefault(event.index, []).append(event)
            case Tokens():
                output.token_ids += event.ids
                output.depths += event.depths
                if event.logprobs is not None:
                    output.logprobs = (output.logprobs or []) + event.logprobs
            case End():
                output.finish_reason, output.error = event.reason, event.error
                output.depth = event.depth
    output.content, output.reasoning = "".join(content), "".join(reasoning)
    for pieces in calls.values():
        arguments = "".join(piece.arguments for piece in pieces)
        output.tool_calls.append(replace(pieces[0], arguments=arguments))
    return output

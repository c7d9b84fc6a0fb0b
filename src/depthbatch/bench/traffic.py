"""A stream becomes requests: when each is due, its prompt and its length."""

import copy
import functools
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard, cast

import numpy as np

from depthbatch.bench.cells import MAX_TOKENS
from depthbatch.bench.datasets import read_dataset
from depthbatch.bench.prompts import Tokens, as_text, made_up
from depthbatch.bench.samples import Dataset, Messages, Sample
from depthbatch.bench.scenario import MAX_REQUESTS, Lengths, Stream
from depthbatch.bench.settings import BenchError

DEFAULT_REQUESTS = 100
DEFAULT_RATE = 1.0
FORCED_LENGTH: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
DEFAULT_INPUT, DEFAULT_OUTPUT = "128", "64"


class Draw(NamedTuple):
    """What chance decides of a request. A file's lengths may yet take the place of these."""

    number: int
    due: float | None
    inputs: int
    outputs: int


@dataclass(slots=True)
class Request:
    stream: Stream
    due: float | None  # seconds into the run; None in a closed loop
    prompt: str | Messages | list[int] | Tokens  # an array is made up, and may be sent as words
    output_tokens: int | None
    body: dict[str, Any]
    texts: Sequence[str | list[int]] = ()  # to embed, in place of a prompt

    def prompt_to_send(self, usual_form: str) -> str | Messages | list[int]:
        """The prompt in its stream's form. Without one, a conversation stays a conversation."""
        if self.texts:
            raise BenchError("send_as embedding is only for `depthbatch bench --url`")
        prompt: Any = self.prompt
        form = self.stream.send_as or usual_form
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist() if form == "ids" else as_text(prompt)
        if form == "chat" and isinstance(prompt, str):
            return [{"role": "user", "content": prompt}]
        if self.stream.send_as == "text" and is_chat(prompt):
            return chat_as_text(prompt)
        return cast("str | Messages | list[int]", prompt)


def is_chat(prompt: Any) -> TypeGuard[Messages]:
    return isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt[:1])


def chat_as_text(messages: Messages) -> str:
    return "\n\n".join(str(message.get("content") or "") for message in messages)


class Traffic:
    """The requests of one stream. The seed fixes their times and lengths."""

    def __init__(self, stream: Stream, seed: int, dataset: Dataset | None = None) -> None:
        self.stream = stream
        self.seed = [seed, zlib.crc32(stream.name.encode(errors="replace"))]
        if stream.dataset and dataset is None:
            wanted = (stream.requests or MAX_REQUESTS) * (stream.texts or 1)
            dataset = read_dataset(stream.dataset, min(wanted, MAX_REQUESTS))
        self.dataset = dataset
        self.samples = dataset.samples if dataset else [Sample()]
        self.inputs = Lengths.parse("input_tokens", stream.input_tokens or DEFAULT_INPUT)
        self.outputs = Lengths.parse("output_tokens", stream.output_tokens or DEFAULT_OUTPUT)
        self.has_text = any(sample.prompt is not None for sample in self.samples)
        self.shares_prefixes = self.has_text or any(s.blocks or s.opening for s in self.samples)
        timed = self.samples[0].offset is not None
        self.replays = timed and not (stream.concurrency or stream.burst)
        self.replays &= stream.arrival in (None, "trace")
        self.replays &= bool(self.samples[-1].offset or not stream.rate)  # an instant can't stretch
        if stream.arrival == "trace" and not timed:
            raise BenchError("arrival is trace, but there is no dataset with timestamps")
        if self.has_text and (stream.input_tokens or stream.send_as == "ids"):
            raise BenchError(f"{stream.dataset} has prompts: drop input_tokens and send_as ids")
        self._chosen: list[Draw] | None = None
        self._pace()

    def faster(self, factor: float) -> "Traffic":
        """The same traffic at `factor` times the rate, if it has a rate."""
        if self.rate is None:
            return self
        other = copy.copy(self)
        other.stream = replace(self.stream, speedup=self.stream.speedup * factor)
        other._pace()
        return other

    def _pace(self) -> None:
        """Set the mean rate, if there is one, and the count, if it is known beforehand."""
        stream = self.stream
        rate = stream.rate
        if self.replays:
            span = self.samples[-1].offset
            self.recorded_rate = (len(self.samples) - 1) / span if span else None
            rate = self.recorded_rate and (rate or self.recorded_rate)
        elif not (rate or stream.burst or stream.concurrency):
            rate = DEFAULT_RATE
        self.rate = rate * stream.speedup if rate else None
        self.count = stream.requests
        if not self.rate and not stream.concurrency:
            if stream.until_others_end or stream.duration or (stream.burst and stream.requests):
                raise BenchError("requests that all come at once need a rate to go on coming")
            self.count = stream.burst or self.count or len(self.samples)
        elif stream.duration and self.rate:
            if not self.count and stream.duration * self.rate > MAX_REQUESTS:
                raise BenchError(f"rate times duration is over {MAX_REQUESTS:,} requests")
            count = max(1, round(stream.duration * self.rate))
            if self.replays:
                end = stream.duration
                count = sum(1 for _ in itertools.takewhile(lambda t: t < end, self._times()))
            self.count = min(count, self.count or count)
        elif not (self.count or stream.duration or stream.until_others_end):
            usual = max(DEFAULT_REQUESTS, 2 * (stream.concurrency or stream.burst or 0))
            once = math.ceil(len(self.samples) / (stream.texts or 1))
            conversations = max(math.ceil(usual / stream.turns), stream.concurrency or 0)
            self.count = once if self.dataset else conversations * stream.turns

    @property
    def width(self) -> int | None:
        """How many requests run together by design."""
        return self.stream.concurrency or (None if self.rate else self.count)

    def _times(self) -> Iterator[float]:
        if self.rate is None:
            yield from itertools.repeat(0.0)
        elif self.replays and self.recorded_rate:
            stretch, lap_time = self.recorded_rate / self.rate, len(self.samples) / self.rate
            for lap in itertools.count():
                yield from (lap * lap_time + (s.offset or 0) * stretch for s in self.samples)
        elif burst := self.stream.burst:
            yield from (index // burst * burst / self.rate for index in itertools.count())
        else:
            random = np.random.default_rng([*self.seed, 0])
            count, variation = self.count or DEFAULT_REQUESTS, max(self.stream.variation(), 1e-6)
            for lap in itertools.count():
                # Scaled to their expected sum, so that a short run has the rate that it claims.
                gaps = random.gamma(variation**-2, size=count) + 1e-300
                shares = (np.cumsum(gaps) - gaps) / gaps.sum()
                yield from ((lap + shares) * count / self.rate).tolist()

    def draws(self) -> Iterator[Draw]:
        stream = self.stream
        random = np.random.default_rng([*self.seed, 1])
        for index, time in enumerate(itertools.islice(self._times(), self.count)):
            due = None if stream.concurrency else stream.start + time
            if not (turn := index % stream.turns):
                opening = self.inputs.draw(random)
            yield Draw(index, due, opening + turn * stream.turn_tokens, self.outputs.draw(random))

    def only(self, draws: list[Draw]) -> "Traffic":
        """The same traffic, with these requests alone."""
        other = copy.copy(self)
        other._chosen = draws
        return other

    def requests(self, salt: int, target_body: dict[str, Any]) -> Iterator[Request]:
        """`salt` changes the words of made-up prompts, so that no run finds another's cached."""
        stream, scale = self.stream, self.stream.length_scale
        for number, due, inputs, outputs in self.draws() if self._chosen is None else self._chosen:
            if stream.embeds:
                body = self._body(Sample(body={}), target_body)
                yield Request(stream, due, "", None, body, list(self._texts(number, salt)))
                continue
            sample, prompt = self._prompt(number, inputs, salt)
            limit = sample.output_tokens
            if stream.output_tokens or (limit is None and sample.body is None):
                limit = outputs
            body = self._body(sample, target_body)
            yield Request(stream, due, prompt, limit and _scaled(limit, scale), body)

    def _prompt(
        self, number: int, inputs: int, salt: int
    ) -> tuple[Sample, str | Messages | list[int] | Tokens]:
        # The turns of a conversation have one seed, so each begins with the one before.
        lap, place = divmod(number // self.stream.turns, len(self.samples))
        sample, scale = self.samples[place], self.stream.length_scale
        if sample.prompt is not None:
            return sample, _resized(sample.prompt, scale)
        inputs = inputs if self.stream.input_tokens else sample.input_tokens or inputs
        return sample, made_up(
            _scaled(inputs, scale), [*self.seed, salt, lap], place, sample, scale
        )

    def _texts(self, request: int, salt: int) -> Iterator[str | list[int]]:
        random, count = np.random.default_rng([*self.seed, 2, request]), self.stream.texts or 1
        for number in range(request * count, (request + 1) * count):
            prompt: Any = self._prompt(number, self.inputs.draw(random), salt)[1]
            if isinstance(prompt, np.ndarray):
                prompt = as_text(prompt)
            yield chat_as_text(prompt) if is_chat(prompt) else prompt

    def bodies(self, target_body: dict[str, Any]) -> list[dict[str, Any]]:
        """The different sets of fields that its requests have."""
        return [self._body(sample, target_body) for sample in self._kinds]

    @functools.cached_property
    def _kinds(self) -> list[Sample]:
        return [*{(sample.workload, repr(sample.body)): sample for sample in self.samples}.values()]

    def _body(self, sample: Sample, target_body: dict[str, Any]) -> dict[str, Any]:
        # A ready-made request keeps its own sampling, and ends when the model ends it.
        body = FORCED_LENGTH if sample.body is None else sample.body
        if sample.workload:
            body = body | {"workload": sample.workload}
        body = body | target_body | self.stream.body
        if self.stream.workload:
            body["workload"] = self.stream.workload
        return {key: value for key, value in body.items() if value is not None}

    def describe(self) -> str:
        stream = self.stream
        if stream.concurrency:
            pace = f"closed loop of {stream.concurrency}"
            if stream.turns > 1:
                pace += f", in conversations of {stream.turns} turns that each add"
                pace += f" {stream.turn_tokens} tokens after {stream.pause:g} s"
        elif self.rate is None:
            pace = "all at once"
        else:
            shape = stream.arrival if stream.arrival and ":" in stream.arrival else "Poisson"
            shape = f"bursts of {stream.burst}" if stream.burst else shape
            if self.replays and self.recorded_rate:
                shape = f"the trace's times at {rounded(self.rate / self.recorded_rate)}× speed"
            pace = f"{shape}, {rounded(self.rate)} a second"
        amount = f"for {stream.duration:g} s" if stream.duration else "until the others end"
        source = f"{stream.input_tokens or DEFAULT_INPUT} tokens in"
        source += f", {stream.output_tokens or DEFAULT_OUTPUT} out" * (not stream.embeds)
        if self.dataset and stream.dataset:
            source = f"{self.dataset.kind} from {stream.dataset.name}"
        source += f"; embeddings, {stream.texts or 1:,} to a request" * stream.embeds
        return f"{f'{self.count:,} requests' if self.count else amount}; {pace}; {source}"

    def notes(self) -> list[str]:
        notes = sorted(self.dataset.notes) if self.dataset else []
        if self.stream.length_scale != 1:
            notes.append(f"input and output lengths are scaled by {self.stream.length_scale:g}")
        if self.dataset and (self.count or 0) * (self.stream.texts or 1) > len(self.samples):
            notes.append(f"the file's {len(self.samples):,} requests are used more than once")
        return [f"Stream {self.stream.name}: {note}." for note in notes]


def rounded(rate: float) -> str:
    """To three significant digits, with no exponent for thousands."""
    return f"{float(f'{rate:.3g}'):,.9g}"


def total_width(traffic: list[Traffic]) -> int | None:
    widths = [each.width or 0 for each in traffic]
    return sum(widths) if all(widths) else None


def _scaled(length: int, scale: float) -> int:
    return min(max(1, round(length * scale)), MAX_TOKENS)


def _resized(prompt: Any, scale: float) -> Any:
    """Text or token ids, cut or repeated to `scale` times their length; messages, each alike."""
    if scale == 1 or not prompt:
        return prompt
    if is_chat(prompt):
        return [
            {**message, "content": _resized(message["content"], scale)}
            if isinstance(message.get("content"), str)
            else message
            for message in prompt
        ]
    length = _scaled(len(prompt), scale)
    return (prompt * math.ceil(length / len(prompt)))[:length]

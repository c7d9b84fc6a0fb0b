"""The engine in the caller's own process."""

import dataclasses
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from depthbatch.checkpoint import Checkpoint
from depthbatch.engine.build import build_engine
from depthbatch.errors import RequestError
from depthbatch.intake import Intake, split_prompts
from depthbatch.options import EngineOptions
from depthbatch.params import SamplingParams
from depthbatch.results import RequestOutput
from depthbatch.text.choice import Choice, deliver, joint_timings
from depthbatch.text.grammar import read_response_format
from depthbatch.text.template import ChatTemplate
from depthbatch.text.tokenizer import Tokenizer
from depthbatch.vllm_flags import from_vllm
from depthbatch.workloads import BUILT_IN

# A call brings all its prompts at once, so no window could gather more.
_WORKLOADS = {
    name: dataclasses.replace(workload, window_ms=0, static_wait_ms=0)
    for name, workload in BUILT_IN.items()
}

_Prompt = str | Sequence[int]
_Chat = Sequence[Mapping[str, Any]]
_Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, by hub name or folder. Options are the flags of `serve`, with underscores."""

    def __init__(
        self, model: str | Path, *, chat_template: str | Path | None = None, **options: Any
    ) -> None:
        settings = EngineOptions(**from_vllm(options))
        checkpoint = Checkpoint.open(model, settings.revision)
        tokenizer = Tokenizer(checkpoint)
        template = ChatTemplate(checkpoint, Path(chat_template) if chat_template else None)
        self._loaded = build_engine(checkpoint, settings, workloads=_WORKLOADS)
        self._intake = Intake(self._loaded.info, tokenizer, template)
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: _Prompt | Sequence[_Prompt],
        sampling_params: _Params = None,
        *,
        echo: bool = False,
        response_format: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Continue each prompt, given as text or token ids. All are checked before any runs."""
        began = time.monotonic()
        pairs = _paired(split_prompts(prompts), sampling_params)
        grammar = self._intake.grammar(read_response_format(response_format))
        groups = [
            self._intake.completion(*pair, grammar=grammar, echo="before" if echo else None)
            for pair in pairs
        ]
        return self._run(groups, began, progress)

    def chat(
        self,
        messages: _Chat | Sequence[_Chat],
        sampling_params: _Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list of them."""
        began = time.monotonic()
        many = isinstance(messages, list | tuple) and all(
            isinstance(chat, list | tuple) for chat in messages
        )
        pairs = _paired(list(messages) if many else [messages], sampling_params)
        schema = read_response_format(response_format)
        groups = [self._intake.chat(*pair, chat_template_kwargs, schema) for pair in pairs]
        return self._run(groups, began, progress)

    def _run(self, groups: list[list[Choice]], began: float, progress: bool) -> list[RequestOutput]:
        with self._lock:
            try:
                ends = self._drive([choice for group in groups for choice in group], progress)
            except BaseException:  # such as Ctrl-C in the middle of a step
                self._loaded.reset()
                raise
        results = []
        for group in groups:
            first, ended = group[0], max(ends[choice.request.id] for choice in group)
            results.append(
                RequestOutput(
                    prompt_token_ids=first.request.prompt.tolist(),
                    outputs=[choice.read() for choice in group],
                    cached_tokens=first.cached_tokens,
                    timings=joint_timings(group, began, ended),
                )
            )
        return results

    def _drive(self, choices: list[Choice], progress: bool) -> dict[int, float]:
        """Run to the end, and say when each request ended."""
        engine, by_id = self._loaded.engine, {choice.request.id: choice for choice in choices}
        ends: dict[int, float] = {}
        for choice in choices:
            engine.submit(choice.request)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        rate = TextColumn("{task.fields[rate]:,.0f} tokens/s")
        with Progress(*columns, rate, console=Console(stderr=True), disable=not progress) as bar:
            task = bar.add_task("Generating", total=len(choices), rate=0)
            began, tokens = time.monotonic(), 0
            while engine.busy:
                if idle := engine.idle_seconds:
                    time.sleep(idle)
                output = engine.step()
                for choice in deliver(output, by_id):
                    if choice.finished:
                        ends[choice.request.id] = time.monotonic()
                    elif choice.stopped:
                        engine.abort(choice.request.id)
                tokens += len(output.request_ids)
                bar.update(task, completed=len(ends), rate=tokens / (time.monotonic() - began))
        return ends


def _paired(inputs: list[Any], params: _Params) -> list[tuple[Any, SamplingParams]]:
    if params is None or isinstance(params, SamplingParams):
        params = [params or SamplingParams()] * len(inputs)
    if len(params) != len(inputs):
        raise RequestError(f"there are {len(inputs)} prompts and {len(params)} sampling_params")
    return list(zip(inputs, params, strict=True))

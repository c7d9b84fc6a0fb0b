"""The engine in the caller's own process."""

import dataclasses
import reprlib
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from depthbatch.core.arrays import Floats
from depthbatch.core.encoding import Task, can_do, wrong_model
from depthbatch.core.errors import EngineError, RequestError
from depthbatch.core.options import EngineOptions
from depthbatch.core.params import SamplingParams, without_numpy
from depthbatch.core.results import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from depthbatch.core.vllm_flags import from_vllm
from depthbatch.core.workloads import BUILT_IN, INTERACTIVE
from depthbatch.engine.build import build_engine
from depthbatch.engine.encoder.build import build_encoder
from depthbatch.engine.sharing import SharedEngine
from depthbatch.frontend.choice import Choice, deliver, joint_timings
from depthbatch.frontend.constraints import read_constraint
from depthbatch.frontend.conversation import Conversation, read_messages, with_effort
from depthbatch.frontend.encoding import (
    EncodeParams,
    EncoderIntake,
    Encoding,
    pair_up,
    read_inputs,
    read_texts,
)
from depthbatch.frontend.events import gather
from depthbatch.frontend.intake import Intake, Prompt, read_ending, split_prompts
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.tools import read_tools
from depthbatch.models.encoders.encoder import is_encoder
from depthbatch.weights.opening import open_checkpoint

# A call brings all its prompts at once, so no window could gather more.
_WORKLOADS = {
    name: dataclasses.replace(workload, window_ms=0, static_wait_ms=0)
    for name, workload in BUILT_IN.items()
}

_Prompt = str | Sequence[int]
_Chat = Sequence[Mapping[str, Any]]
_Settings = SamplingParams | Mapping[str, Any]
_Params = _Settings | Sequence[_Settings] | None
_BAR_SECONDS = 0.1


class LLM:
    """A model, by hub name or folder. Options are the flags of `serve`, with underscores."""

    def __init__(
        self, model: str | Path, *, chat_template: str | Path | None = None, **options: Any
    ) -> None:
        settings = EngineOptions(**from_vllm(without_numpy(options)))
        checkpoint = open_checkpoint(model, settings)
        template_path = Path(chat_template) if chat_template else None
        self._name, self._lock = str(model), threading.Lock()
        self._task: Task = "generate"
        if is_encoder(checkpoint, settings):
            self._encoder = build_encoder(checkpoint, settings)
            self._texts = EncoderIntake(checkpoint, self._encoder.info, template_path)
            self._task = self._encoder.info.task
            return
        tokenizer = Tokenizer(checkpoint)
        template = ChatTemplate(checkpoint, template_path)
        self._loaded = build_engine(checkpoint, settings, workloads=_WORKLOADS)
        self._intake = Intake(self._loaded.info, tokenizer, template)
        self._needs_reset = False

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
        inputs = split_prompts(without_numpy(prompts))
        return self._run(inputs, sampling_params, response_format, echo, progress, began)

    def chat(
        self,
        messages: _Chat | Sequence[_Chat],
        sampling_params: _Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list of them."""
        began = time.monotonic()
        chats = without_numpy(messages)
        if not isinstance(chats, list | tuple) or any(isinstance(c, Mapping) for c in chats):
            chats = [chats]
        tools = list(tools) if isinstance(tools, tuple) else tools
        offered = read_tools(*without_numpy((tools, tool_choice, parallel_tool_calls)))
        variables = without_numpy(chat_template_kwargs) or {}
        ending = read_ending(add_generation_prompt, continue_final_message)
        inputs = [Conversation(read_messages(chat), offered, variables, ending) for chat in chats]
        return self._run(inputs, sampling_params, response_format, False, progress, began)

    def embed(
        self,
        prompts: _Prompt | Sequence[_Prompt],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each text, or for each list of token ids."""
        self._require("embed")
        params = EncodeParams(
            dimensions=without_numpy(dimensions),
            prompt_name=prompt_name,
            truncate_prompt_tokens=without_numpy(truncate_prompt_tokens),
        )
        inputs = read_inputs(without_numpy(prompts), "prompts")
        encoding = self._texts.embed(inputs, params, "prompts")
        return [
            EmbeddingRequestOutput(list(tokens.ids), EmbeddingOutput(vector))
            for tokens, vector in zip(encoding.tokens, self._encode(encoding).tolist(), strict=True)
        ]

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[ScoringRequestOutput]:
        """Each document against the one query, or against its own."""
        self._require("score")
        params = EncodeParams(
            instruction=instruction, truncate_prompt_tokens=without_numpy(truncate_prompt_tokens)
        )
        firsts = read_texts(without_numpy(queries), "queries")
        pairs = pair_up(firsts, read_texts(without_numpy(documents), "documents"), "queries")
        encoding = self._texts.score(pairs, params, "documents")
        return [
            ScoringRequestOutput(list(tokens.ids), ScoringOutput(score))
            for tokens, score in zip(encoding.tokens, self._encode(encoding).tolist(), strict=False)
        ]

    def _require(self, task: Task) -> None:
        if not can_do(self._task, task):
            raise wrong_model(self._name, self._task, task)

    def _encode(self, encoding: Encoding) -> Floats:
        with self._lock:  # a new engine, so that Ctrl-C leaves nothing behind
            engine = SharedEngine(None, {0: self._encoder.new_engine(_WORKLOADS)}, _WORKLOADS)
            engine.submit(encoding.request(0, 0, INTERACTIVE))
            while not (finished := engine.step().finished):
                pass
        if (pooled := finished[0].pooled) is None:
            raise EngineError(finished[0].error)
        return encoding.read(pooled)

    def _run(
        self,
        inputs: Sequence[Prompt],
        params: _Params,
        response_format: Mapping[str, Any] | None,
        echo: bool,
        progress: bool,
        began: float,
    ) -> list[RequestOutput]:
        self._require("generate")
        pairs = zip(inputs, _params_for_each(params, len(inputs)), strict=True)
        prompts = [(_told_the_effort(prompt, each), each) for prompt, each in pairs]
        constraint = read_constraint({"response_format": without_numpy(response_format)})
        groups = self._intake.prepare(prompts, constraint, "before" if echo else None)
        with self._lock:
            # Ctrl-C may leave the engine in the middle of a step, and a second one may cut short
            # any cleaning up. So the next call does that, as often as it takes.
            if self._needs_reset:
                self._loaded.reset()
            self._needs_reset = True
            ends = self._drive([choice for group in groups for choice in group], progress)
            self._needs_reset = False
        return [_result(group, began, max(ends[c.request.id] for c in group)) for group in groups]

    def _drive(self, choices: list[Choice], progress: bool) -> dict[int, float]:
        """Run to the end, and say when each request ended."""
        engine, by_id = self._loaded.engine, {choice.request.id: choice for choice in choices}
        ends: dict[int, float] = {}
        for choice in choices:
            engine.submit(choice.request)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        rate = TextColumn("{task.fields[rate]:,.0f} tokens/s")
        # With no thread and no hold on stdout, the bar leaves nothing behind after Ctrl-C.
        with Progress(
            *columns,
            rate,
            console=Console(stderr=True),
            disable=not progress,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            task = bar.add_task("Generating", total=len(choices), rate=0)
            began = drawn = time.monotonic()
            tokens = 0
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
                now = time.monotonic()
                bar.update(task, completed=len(ends), rate=tokens / (now - began))
                if now - drawn > _BAR_SECONDS:
                    drawn = now
                    bar.refresh()
        return ends


def _told_the_effort(prompt: Prompt, params: SamplingParams) -> Prompt:
    if not isinstance(prompt, Conversation):
        return prompt
    variables = with_effort(prompt.variables, params.reasoning_effort)
    return dataclasses.replace(prompt, variables=variables)


def _result(choices: list[Choice], began: float, ended: float) -> RequestOutput:
    outputs = [gather(choice.index, choice.read()) for choice in choices]
    for output, choice in zip(outputs, choices, strict=True):
        output.text = choice.text if choice.turn else output.content
    first, timings = choices[0], joint_timings(choices, began, ended)
    return RequestOutput(first.request.prompt.tolist(), outputs, first.cached_tokens, timings)


def _params_for_each(given: _Params, count: int) -> list[SamplingParams]:
    given = without_numpy(given)
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [_params(given)] * count
    if len(given) != count:
        raise RequestError(f"there are {count} prompts and {len(given)} sampling_params")
    return [_params(each) for each in given]


def _params(given: Any) -> SamplingParams:
    if isinstance(given, SamplingParams):
        return given
    if not isinstance(given, Mapping | None):
        message = f"sampling_params must be SamplingParams or a dict, not {reprlib.repr(given)}"
        raise RequestError(message, "sampling_params")
    if unknown := set(given or ()) - {field.name for field in dataclasses.fields(SamplingParams)}:
        names = ", ".join(sorted(map(str, unknown)))
        raise RequestError(f"SamplingParams has no field {names}", "sampling_params")
    return SamplingParams(**given or {})

"""The benchmark's requests become the engine's, at a fraction of the usual cost."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from depthbatch.bench.traffic import DEFAULT_OUTPUT, Request, is_chat
from depthbatch.core import protocol
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import RequestError
from depthbatch.core.params import SamplingParams
from depthbatch.core.protocol import ModelInfo
from depthbatch.core.requests import context_error, make_request
from depthbatch.frontend.intake import Intake
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer

# The fields of a request that change what it costs.
COSTLY_FIELDS = ("workload", "depth", "exit_criterion", "exit_threshold", "min_depth")


@functools.cache
def _text_tools(checkpoint: Checkpoint) -> tuple[Tokenizer, ChatTemplate]:
    return Tokenizer(checkpoint), ChatTemplate(checkpoint)


class RequestMaker:
    def __init__(self, checkpoint: Checkpoint, info: ModelInfo) -> None:
        self._checkpoint, self._info = checkpoint, info
        self._patterns: dict[str, protocol.Request] = {}
        self._ids = itertools.count()

    @functools.cached_property
    def _intake(self) -> Intake:
        return Intake(self._info, *_text_tools(self._checkpoint))

    def pattern(self, body: dict[str, Any]) -> protocol.Request:
        """A checked request with these fields, and a prompt of one token."""
        fields = {key: body[key] for key in COSTLY_FIELDS if key in body}
        if (key := repr(fields)) not in self._patterns:
            self._patterns[key] = make_request(0, [0], SamplingParams(**fields), self._info)
        return self._patterns[key]

    def __call__(self, request: Request) -> protocol.Request | RequestError:
        """Every answer runs to its limit."""
        info, outputs = self._info, request.output_tokens or int(DEFAULT_OUTPUT)
        try:
            pattern = self.pattern(request.body)
            if isinstance(request.prompt, np.ndarray) and not request.stream.send_as:
                tokens = request.prompt.astype(np.int32)
            else:
                intake = self._intake
                prompt, params = request.prompt_to_send("ids"), SamplingParams(max_tokens=1)
                [choice] = (intake.chat if is_chat(prompt) else intake.completion)(prompt, params)
                tokens = choice.request.prompt.astype(np.int32)
            if len(tokens) + outputs > info.context:
                raise context_error(info, "The prompt and its answer do not fit.", "prompt")
        except RequestError as error:
            return error
        return dataclasses.replace(pattern, id=next(self._ids), prompt=tokens, max_tokens=outputs)

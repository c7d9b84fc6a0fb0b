"""From texts to an encoder's request, and from its results to vectors and scores."""

import itertools
import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from depthbatch.core.arrays import Floats
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.encoding import EncodeRequest, EncoderInfo
from depthbatch.core.errors import RequestError
from depthbatch.core.params import check_number, check_text
from depthbatch.core.protocol import Finished
from depthbatch.core.requests import context_error
from depthbatch.core.timings import Timings
from depthbatch.frontend.encoder_tokens import EncoderTokenizer, Tokens

_BATCH = 64  # texts that are tokenized at once; a refusal waits for no more than these
_MAX_INSTRUCTION = 64 << 10  # characters; it is tokenized whole, with every input

Input = str | Sequence[int]


@dataclass(frozen=True, kw_only=True)
class EncodeParams:
    truncate_prompt_tokens: int | None = None  # -1 is the model's limit
    truncation_side: str | None = None
    prompt_name: str | None = None
    instruction: str | None = None  # a prompt of the caller's own
    dimensions: int | None = None
    use_activation: bool | None = None  # False leaves a score's sigmoid out
    add_special_tokens: bool | None = None
    max_tokens_per_doc: int | None = None
    most_tokens: float = math.inf  # in all, before any are cut


@dataclass(frozen=True)
class Encoding:
    """A request's tokens, and what turns the engine's results into its answer."""

    tokens: list[Tokens]
    unpooled: int
    read: Callable[[Floats], Floats]

    def request(self, id: int, model: int, workload: str, owner: str = "") -> EncodeRequest:
        lengths = np.array([len(each.ids) for each in self.tokens])
        ids = itertools.chain.from_iterable(each.ids for each in self.tokens)
        tokens = np.fromiter(ids, np.int32, lengths.sum())
        types, start = np.zeros(len(tokens), np.int32), 0
        for each in self.tokens:
            types[start : start + len(each.types)] = each.types
            start += len(each.ids)
        return EncodeRequest(id, model, tokens, lengths, types, self.unpooled, workload, owner)


@dataclass
class Encoded:
    """A request on its way through a server. It is to an encoder what `Choice` is to a decoder."""

    request: EncodeRequest
    read: Callable[[Floats], Floats]
    finished: Finished | None = None

    def timings(self, seconds: float) -> Timings:
        """For a caller that waited so long."""
        assert self.finished
        return self.finished.timings.seen_from_outside(seconds, seconds)


def read_inputs(given: Any, param: str) -> list[Input]:
    """A text, token ids, or a list of either."""
    if isinstance(given, list | tuple) and not given:
        raise RequestError(f"{param} is an empty list", param)
    is_one = not isinstance(given, list | tuple) or isinstance(given[0], int)
    inputs = [given] if is_one else list(given)
    for index, each in enumerate(inputs):
        if not isinstance(each, str | list | tuple):
            problem = f"must be a text or a list of token ids, not {reprlib.repr(each)}"
            raise RequestError(f"{param}[{index}] {problem}", param)
        if not each:
            raise RequestError(f"{param}[{index}] is empty", param)
    return inputs


def read_texts(given: Any, param: str) -> list[str]:
    """A text, or a list of them."""
    texts = list(given) if isinstance(given, list | tuple) else [given]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise RequestError(f"{param}[{index}] must be a text, not {reprlib.repr(text)}", param)
    read_inputs(texts, param)
    return texts


def pair_up(queries: list[str], documents: list[str], param: str) -> list[tuple[str, str]]:
    if len(queries) not in (1, len(documents)):
        counts = f"{len(queries)} queries and {len(documents)} documents"
        raise RequestError(f"there are {counts}: send one query, or one for each", param)
    return list(zip(itertools.cycle(queries), documents))


class EncoderIntake:
    """Checks everything, so that nothing which could be refused is queued."""

    def __init__(
        self, checkpoint: Checkpoint, info: EncoderInfo, template: Path | None = None
    ) -> None:
        self.info, self.tokenizer = info, EncoderTokenizer(checkpoint, info, template)

    def embed(
        self, inputs: Sequence[Input], params: EncodeParams, param: str, names: Sequence[str] = ()
    ) -> Encoding:
        """`names` are what errors call the inputs, if not `param[index]`."""
        info, dimensions = self.info, params.dimensions
        if dimensions is not None:
            check_number("dimensions", dimensions, 1, info.width, whole=True)
            if info.dimensions and dimensions not in info.dimensions:
                allowed = ", ".join(map(str, info.dimensions))
                message = f"this model was not trained for dimensions {dimensions}, only {allowed}"
                raise RequestError(message, "dimensions")
        prompt, special = self._prompt(params), params.add_special_tokens is not False
        if prompt != info.default_prompt and not all(isinstance(x, str) for x in inputs):
            raise RequestError("a prompt cannot go before token ids", param)

        def tokenize(batch: Sequence[Input], limit: int, from_left: bool) -> list[Tokens]:
            texts = [prompt + each for each in batch if isinstance(each, str)]
            encoded = iter(self.tokenizer.texts(texts, special, limit, from_left, param))
            return [
                next(encoded) if isinstance(each, str) else Tokens.cut(each, limit, from_left)
                for each in batch
            ]

        def read(vectors: Floats) -> Floats:
            if dimensions is None or dimensions == info.width:
                return vectors[:, : dimensions or info.default_dimensions]
            return _unit(vectors[:, :dimensions]) if info.normalizes else vectors[:, :dimensions]

        tokens = self._tokenized(inputs, tokenize, params, param, names)
        if info.pools_prompt or not prompt:
            return Encoding(tokens, 0, read)
        return Encoding(tokens, self.tokenizer.prompt_length(prompt, special), read)

    def score(self, pairs: Sequence[tuple[str, str]], params: EncodeParams, param: str) -> Encoding:
        """An embedder's score is the cosine of the two vectors."""
        if (most := params.max_tokens_per_doc) is not None:
            check_number("max_tokens_per_doc", most, 1, np.inf, whole=True)
            pairs = [(query, self.tokenizer.start_of(text, most, param)) for query, text in pairs]
        prompt = self._prompt(params)
        if self.info.task == "embed":
            return self._cosines(pairs, params, param)

        def tokenize(batch: Sequence[tuple[str, str]], limit: int, from_left: bool) -> list[Tokens]:
            return self.tokenizer.pairs(batch, prompt, limit, from_left, param)

        def read(results: Floats) -> Floats:
            scores = results[:, 0]
            if self.info.sigmoid and params.use_activation is not False:
                scores = np.exp(-np.logaddexp(0, -scores.astype(float))).astype(np.float32)
            return scores

        return Encoding(self._tokenized(pairs, tokenize, params, param), 0, read)

    def _cosines(
        self, pairs: Sequence[tuple[str, str]], params: EncodeParams, param: str
    ) -> Encoding:
        queries = {query: index for index, (query, _) in reversed([*enumerate(pairs)])}
        rows = {query: len(pairs) + index for index, query in enumerate(queries)}
        names = [f"{param}[{index}]" for index in range(len(pairs))]
        names += [f"the query of {names[index]}" for index in queries.values()]
        encoding = self.embed([*(text for _, text in pairs), *queries], params, param, names)
        as_vectors = encoding.read

        def read(results: Floats) -> Floats:
            vectors = _unit(as_vectors(results))
            scores: Floats = (vectors[: len(pairs)] * vectors[[rows[q] for q, _ in pairs]]).sum(1)
            return scores

        return Encoding(encoding.tokens, encoding.unpooled, read)

    def _prompt(self, params: EncodeParams) -> str:
        name, prompts = params.prompt_name, self.info.prompts
        if params.instruction is not None:
            if not isinstance(params.instruction, str) or name is not None:
                raise RequestError("instruction must be a text, without prompt_name", "instruction")
            if len(params.instruction) > _MAX_INSTRUCTION:
                message = f"instruction is over the limit of {_MAX_INSTRUCTION:,} characters"
                raise RequestError(message, "instruction")
            check_text("instruction", params.instruction)
            return params.instruction
        if name is not None and not (isinstance(name, str) and name in prompts):
            known = ", ".join(prompts) or "none"
            message = f"this model has no prompt named {reprlib.repr(name)}; it has {known}"
            raise RequestError(message, "prompt_name")
        return self.info.default_prompt if name is None else prompts[name]

    def _tokenized(
        self,
        inputs: Sequence[Any],
        tokenize: Callable[[Sequence[Any], int, bool], list[Tokens]],
        params: EncodeParams,
        param: str,
        names: Sequence[str] = (),
    ) -> list[Tokens]:
        info, cut, side = self.info, params.truncate_prompt_tokens, params.truncation_side
        if cut is not None and cut != -1:
            check_number("truncate_prompt_tokens", cut, 1, info.context, whole=True)
        if side not in (None, "left", "right"):
            raise RequestError("truncation_side must be left or right", "truncation_side")
        limit, tokens = info.context if cut in (None, -1) else int(cut or 0), list[Tokens]()
        total = 0
        for start in range(0, len(inputs), _BATCH):
            for each in tokenize(inputs[start : start + _BATCH], limit, side == "left"):
                name = names[len(tokens)] if names else f"{param}[{len(tokens)}]"
                length = len(each.ids) + each.dropped
                if each.dropped and cut is None:
                    count = f"{length}" if each.is_counted else f"more than {length}"
                    problem = f"{name} has {count} tokens. Set truncate_prompt_tokens to cut it."
                    raise context_error(info, problem, param)
                if (total := total + length) > params.most_tokens:
                    problem = f"is over the limit of {params.most_tokens:,} tokens in all"
                    raise RequestError(f"{param} {problem}: send several requests", param)
                if not each.ids:
                    raise RequestError(f"{name} is empty once it is tokenized", param)
                if set(map(type, each.ids)) != {int} or not (
                    0 <= min(each.ids) <= max(each.ids) < info.vocabulary
                ):
                    raise RequestError(
                        f"the token ids of {name} must be integers from 0 to {info.vocabulary - 1}."
                        " If a client made them with another model's tokenizer, have it send text",
                        param,
                    )
                tokens.append(each)
        return tokens


def _unit(vectors: Floats) -> Floats:
    lengths = np.sqrt((vectors * vectors).sum(1, keepdims=True))
    unit: Floats = vectors / np.maximum(lengths, 1e-12)
    return unit

"""Embeddings as OpenAI has them, reranking as Cohere and Jina do, and scores as vLLM does."""

import base64
import dataclasses
import time
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, Field, TypeAdapter
from starlette.responses import Response

from depthbatch.core.arrays import Floats
from depthbatch.core.encoding import Task
from depthbatch.core.errors import RequestError
from depthbatch.frontend.encoding import (
    EncodeParams,
    EncoderIntake,
    Encoding,
    pair_up,
    read_inputs,
    read_texts,
)
from depthbatch.server.bodies import Strict, checked, parse_fields
from depthbatch.server.exchange import Exchange
from depthbatch.server.unsupported import refuse_fields
from depthbatch.server.wire import Json, JsonResponse, encode_json, error_response

MAX_VECTORS, MAX_PAIRS, MAX_TOKENS = 2048, 10_000, 4_000_000  # in one request
MAX_CHARACTERS = 32 << 20  # a query or an instruction is sent once, but tokenized many times

# Other servers' fields that would change the answer, and the values at which they change nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("activation", "normalize", "normalized", "softmax"), ()),
    **dict.fromkeys(("input_type", "task", "messages", "top_k", "output_dimension"), ()),
    **dict.fromkeys(("max_chunks_per_doc", "max_tokens_per_query", "embd_normalize"), ()),
    **dict.fromkeys(("prompt", "instruct", "chat_template", "lora_path"), ()),
    **dict.fromkeys(("max_length", "truncate_dim", "normalize_embeddings"), ()),
    **dict.fromkeys(("late_chunking", "raw_scores", "return_embeddings", "stream"), (False,)),
    **dict.fromkeys(("truncate", "truncation"), (False, "NONE")),
    **dict.fromkeys(("embedding_type", "output_dtype"), ("float",)),
    "chat_template_kwargs": ({},),
    **dict.fromkeys(("embed_dtype", "precision"), ("float32",)),
    "endianness": ("native", "little"),
    "rank_fields": (["text"],),
}
_PARAMS = {field.name for field in dataclasses.fields(EncodeParams)} - {"most_tokens"}
# Python's own encoder would take half as long over a short text's vector as the model does.
_floats_as_json = TypeAdapter(list[float]).dump_json


class _Body(Strict):
    model: str | None = None
    workload: str | None = None
    service_tier: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_name: str | None = None
    instruction: str | None = None


class _EmbeddingsBody(_Body):
    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    add_special_tokens: bool | None = None


class _PairsBody(_Body):
    use_activation: bool | None = None
    max_tokens_per_doc: int | None = None


class _RerankBody(_PairsBody):
    query: str
    documents: list[Any]
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool | None = None


class _ScoreBody(_PairsBody):
    text_1: Any = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: Any = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


class EncodingDialect(ABC):
    """An instance serves one request."""

    task: ClassVar[Task]
    body: _Body
    size: int  # about how many characters it has to tokenize
    _count: int  # of texts or pairs

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.size = exchange, len(exchange.body)
        fields = parse_fields(exchange.body)
        self._read(fields)
        own = type(self.body).model_fields
        refuse_fields(fields, _REFUSED | dict.fromkeys(_PARAMS - own.keys(), ()))
        given = {name: getattr(self.body, name) for name in _PARAMS & own.keys()}
        self._params = EncodeParams(**given, most_tokens=MAX_TOKENS)
        self.size += self._count * len(self.body.instruction or "")
        if self.size > MAX_CHARACTERS:
            raise RequestError(
                "with its query or instruction before each text, this request is over the limit"
                f" of {MAX_CHARACTERS:,} characters: send several requests"
            )

    @abstractmethod
    def _read(self, fields: Json) -> None: ...

    @abstractmethod
    def encoding(self, intake: EncoderIntake) -> Encoding: ...

    @abstractmethod
    def _reply(self, results: Floats, common: Json) -> Response: ...

    def whole(self) -> Response:
        exchange = self.exchange
        results, tokens = exchange.read_encoded(), exchange.prompt_tokens
        assert exchange.timings
        common = {
            "id": exchange.id,
            "created": int(time.time()),
            "model": exchange.model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "timings": exchange.timings.as_json(),
        }
        return self._reply(results, common)

    def error(self, error: Exception) -> Response:
        return error_response(error, self.exchange.route)


class Embeddings(EncodingDialect):
    task = "embed"
    body: _EmbeddingsBody

    def _read(self, fields: Json) -> None:
        refuse_fields(fields, {"messages": ()})  # ahead of the error for its missing input
        self.body = checked(_EmbeddingsBody, fields)
        self._inputs = read_inputs(self.body.input, "input")
        self._count = len(self._inputs)
        _check_count(self._count, MAX_VECTORS, "input")

    def encoding(self, intake: EncoderIntake) -> Encoding:
        return intake.embed(self._inputs, self._params, "input")

    def _reply(self, results: Floats, common: Json) -> Response:
        def written(vector: Floats) -> bytes:
            if self.body.encoding_format == "base64":
                return b'"%b"' % base64.b64encode(vector.astype("<f4").tobytes())
            return _floats_as_json(vector.tolist())

        data = b",".join(
            b'{"object":"embedding","index":%d,"embedding":%b}' % (index, written(vector))
            for index, vector in enumerate(results)
        )
        body = b'{"object":"list","data":[%b],%b' % (data, encode_json(common)[1:])
        return Response(body, media_type=JsonResponse.media_type)


class _Pairs(EncodingDialect):
    task = "score"

    def _pair_up(self, queries: list[str], documents: list[str], param: str) -> None:
        self._count = len(documents)
        _check_count(self._count, MAX_PAIRS, param)
        self._pairs, self._param = pair_up(queries, documents, param), param
        self.size = sum(len(query) + len(document) for query, document in self._pairs)

    def encoding(self, intake: EncoderIntake) -> Encoding:
        return intake.score(self._pairs, self._params, self._param)


class Rerank(_Pairs):
    body: _RerankBody

    def _read(self, fields: Json) -> None:
        self.body = body = checked(_RerankBody, fields)
        documents = [
            each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each
            for each in body.documents
        ]
        self._pair_up(
            read_texts(body.query, "query"), read_texts(documents, "documents"), "documents"
        )

    def _reply(self, results: Floats, common: Json) -> Response:
        def result(index: int) -> Json:
            scored = {"index": index, "relevance_score": float(results[index])}
            if self.body.return_documents is False:
                return scored
            return scored | {"document": {"text": self._pairs[index][1]}}

        best = np.argsort(-results, kind="stable")[: self.body.top_n or None].tolist()
        return JsonResponse(common | {"results": list(map(result, best))})


class Scores(_Pairs):
    body: _ScoreBody

    def _read(self, fields: Json) -> None:
        self.body = body = checked(_ScoreBody, fields)
        self._pair_up(
            read_texts(body.text_1, "text_1"), read_texts(body.text_2, "text_2"), "text_2"
        )

    def _reply(self, results: Floats, common: Json) -> Response:
        scores = enumerate(results.tolist())
        data = [{"object": "score", "index": index, "score": score} for index, score in scores]
        return JsonResponse({"object": "list", "data": data} | common)


def _check_count(count: int, limit: int, param: str) -> None:
    if count > limit:
        problem = f"has {count:,} entries, and the limit is {limit:,}"
        raise RequestError(f"{param} {problem}: send several requests", param)

"""OpenVINO GenAI's continuous batching behind just the routes that `depthbatch bench` needs.

Run it in an environment of its own, with openvino-genai, aiohttp, tokenizers and uvloop.
"""

import argparse
import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import openvino as ov
import openvino_genai as genai
import uvloop
from aiohttp import web
from openvino_genai.py_openvino_genai import GenerationHandle, GenerationOutput
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

FIELDS = {"model", "prompt", "max_tokens", "ignore_eos", "stream_options", "return_token_ids"}
FIXED = {"stream": True, "temperature": 0}
# A new connection takes several turns of the event loop to reach its handler. With one turn
# between steps, it would wait several steps.
TURNS_BETWEEN_STEPS = 8


class Engine:
    """Steps on the event loop, so that no thread of ours competes with OpenVINO's for a core."""

    def __init__(self, pipeline: genai.ContinuousBatchingPipeline) -> None:
        self.pipeline, self.ids = pipeline, itertools.count()
        self.submitted, self.stepped = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        while await self.submitted.wait():
            while self.pipeline.has_non_finished_requests():
                self.pipeline.step()
                self.stepped.set()
                self.stepped.clear()
                for _ in range(TURNS_BETWEEN_STEPS):
                    await asyncio.sleep(0)
            self.submitted.clear()

    def submit(self, prompt: list[int], config: genai.GenerationConfig) -> GenerationHandle:
        tensor = ov.Tensor(ov.Type.i64, [1, len(prompt)])
        tensor.data[0] = prompt
        self.submitted.set()
        return self.pipeline.add_request(next(self.ids), tensor, config)

    async def outputs(self, handle: GenerationHandle) -> AsyncIterator[GenerationOutput]:
        while handle.can_read() or handle.get_status() == genai.GenerationStatus.RUNNING:
            if handle.can_read():
                for output in handle.read().values():
                    yield output
            else:
                await self.stepped.wait()


class Routes:
    def __init__(self, engine: Engine, model: Path, context: int) -> None:
        self.engine, self.name, self.context = engine, model.name, context
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.vocabulary = range(self.tokenizer.get_vocab_size())

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": self.name}]})

    def parse(self, body: dict[str, Any]) -> tuple[list[int], genai.GenerationConfig]:
        if unknown := body.keys() - FIELDS - FIXED.keys():
            raise ValueError(f"unsupported fields: {', '.join(sorted(unknown))}")
        for field, value in FIXED.items():
            if body.get(field) != value:
                raise ValueError(f"{field} must be {json.dumps(value)}")
        prompt, length = body.get("prompt"), body.get("max_tokens")
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt).ids
        if not prompt or any(type(id_) is not int or id_ not in self.vocabulary for id_ in prompt):
            raise ValueError("prompt must be text, or a list of this model's token ids")
        if type(length) is not int or not 0 < length <= self.context - len(prompt):
            raise ValueError(f"max_tokens must be at least 1, and fit a context of {self.context}")
        config = genai.GenerationConfig(max_new_tokens=length)
        config.ignore_eos = body.get("ignore_eos", False)
        return prompt, config

    async def completions(self, request: web.Request) -> web.StreamResponse:
        try:
            prompt, config = self.parse(await request.json())
        except (ValueError, TypeError, AttributeError) as error:
            return web.json_response({"error": {"message": str(error)}}, status=400)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        handle = self.engine.submit(prompt, config)
        decoder, count = DecodeStream(skip_special_tokens=True), 0
        try:
            async for output in self.engine.outputs(handle):
                ids, reason = output.generated_ids, output.finish_reason.name.lower()
                count += len(ids)
                text = "".join(decoder.step(self.tokenizer, id_) or "" for id_ in ids)
                finish = None if reason == "none" else reason
                choice = {"index": 0, "text": text, "token_ids": ids, "finish_reason": finish}
                await response.write(event(choices=[choice]))
            status = handle.get_status()
        except ConnectionResetError:
            return response
        finally:
            handle.cancel()  # frees the cache if the client left early
        if status == genai.GenerationStatus.IGNORED:
            await response.write(event(error={"message": "the request does not fit the cache"}))
        else:
            usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
            await response.write(event(choices=[], usage=usage) + b"data: [DONE]\n\n")
        return response


def event(**fields: object) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


async def serve(options: argparse.Namespace) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    for name, value in options.scheduler.items():
        setattr(scheduler, name, value)
    properties = {"INFERENCE_NUM_THREADS": options.threads, **options.properties}
    engine = Engine(genai.ContinuousBatchingPipeline(options.model, scheduler, "CPU", properties))
    routes, app = Routes(engine, options.model, options.context), web.Application()
    app.router.add_get("/v1/models", routes.models)
    app.router.add_post("/v1/completions", routes.completions)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", options.port).start()
    await engine.run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder from `optimum-cli export openvino`")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--context", type=int, default=8192, help="most tokens of a request")
    parser.add_argument("--scheduler", type=json.loads, default={}, help="SchedulerConfig, as JSON")
    parser.add_argument("--properties", type=json.loads, default={}, help="the CPU's, as JSON")
    uvloop.run(serve(parser.parse_args()))


if __name__ == "__main__":
    main()

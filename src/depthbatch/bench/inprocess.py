"""The engine as a target, driven in this process with no web library."""

import dataclasses
import gc
import time
from collections.abc import Callable
from typing import Any

from depthbatch.bench.limit import read_bandwidth
from depthbatch.bench.schedule import Record, Schedule
from depthbatch.bench.settings import BenchError, check_key, engine_settings
from depthbatch.bench.steplog import StepLog
from depthbatch.bench.targets import Target, TargetSpec
from depthbatch.bench.traffic import Request, is_chat
from depthbatch.core import host, protocol
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.config import ConfigFile
from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.core.options import EngineOptions
from depthbatch.core.params import SamplingParams
from depthbatch.engine.build import LoadedEngine, build_engine
from depthbatch.engine.loading import LOAD_OPTIONS, LoadedModel
from depthbatch.frontend.intake import Intake
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.weights.opening import open_checkpoint

LONGEST_SLEEP = 0.1
ROOM_TO_LOAD = 2  # times the last engine's weights: one more of them, and as much again for caches
BODY_FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]


def load_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    file: ConfigFile,
    model: LoadedModel | None = None,
) -> LoadedEngine:
    loaded = build_engine(checkpoint, options, model, file.workloads)
    loaded.info = dataclasses.replace(loaded.info, default_workload=file.default_workload)
    return loaded


class Engines:
    """Keeps engines loaded while memory lasts. Targets with equal options share one.

    Others share weights where they can: two copies can differ in speed by where they lie in
    memory, and no interleaving would cancel that.
    """

    def __init__(self) -> None:
        self.loaded: dict[str, LoadedEngine] = {}
        self.intakes: dict[str, Intake] = {}
        self._models: dict[tuple[Any, ...], LoadedModel] = {}
        self._largest = 0

    def load(
        self, key: str, checkpoint: Checkpoint, options: EngineOptions, file: ConfigFile
    ) -> bool:
        if key in self.loaded:
            return False
        source = checkpoint, *(getattr(options, name) for name in LOAD_OPTIONS)
        if source not in self._models and host.free_memory() < ROOM_TO_LOAD * self._largest:
            self.loaded.clear()
            self._models.clear()
            gc.collect()
        loaded = self.loaded[key] = load_engine(checkpoint, options, file, self._models.get(source))
        self._models[source] = loaded.model
        self.intakes[key] = Intake(loaded.info, Tokenizer(checkpoint), ChatTemplate(checkpoint))
        weights = sum(meter.weight_bytes for meter in loaded.stages.meters.values())
        self._largest = max(self._largest, weights)
        return True


def engine_targets(specs: list[TargetSpec], timeout: float) -> list[Target]:
    engines = Engines()
    return [EngineTarget(spec, timeout, engines) for spec in specs]


class EngineTarget:
    def __init__(self, spec: TargetSpec, timeout: float, engines: Engines) -> None:
        self.spec, self._timeout, self._engines = spec, timeout, engines
        for key in spec.body:
            check_key(key, BODY_FIELDS)
        try:
            settings = engine_settings(spec.settings)
            self._options, self._file = settings.engine, settings.file
            if "speculation" not in {*spec.settings, *self._file.flags}:
                self._options = dataclasses.replace(self._options, speculation="off")
            self._checkpoint = open_checkpoint(spec.address, self._options)
        except ConfigError as error:
            raise BenchError(f"{spec.name}: {error}") from None
        workloads = self._file.default_workload, self._file.workloads
        self.cache_key = f"{spec.address} {self._options} {workloads}"

    def open(self) -> bool:
        try:
            return self._engines.load(self.cache_key, self._checkpoint, self._options, self._file)
        except ConfigError as error:
            raise BenchError(f"{self.spec.name}: {error}") from None

    def prepare(self, request: Request) -> protocol.Request | RequestError:
        """A request that the server would refuse is refused here too, when its time comes."""
        for key in request.stream.body:
            check_key(key, BODY_FIELDS)
        intake, prompt = self._engines.intakes[self.cache_key], request.prompt_to_send("ids")
        try:
            given = {key: value for key, value in request.body.items() if key in BODY_FIELDS}
            params = SamplingParams(**given, max_tokens=request.output_tokens)
            [choice] = (intake.chat if is_chat(prompt) else intake.completion)(prompt, params)
        except RequestError as error:
            return error
        return choice.request

    def run(self, schedule: Schedule, tick: Callable[[], None]) -> dict[str, Any]:
        loaded = self._engines.loaded[self.cache_key]
        before = self._bandwidth()
        log, records = StepLog(loaded), dict[int, Record]()
        try:
            self._drive(loaded, schedule, tick, log, records)
        finally:
            work = log.settle(records, schedule.width, max(before, self._bandwidth()))
        return {"engine": {"description": loaded.summary, **work}}

    def _bandwidth(self) -> float:
        if self._options.device != "cuda":
            return read_bandwidth(self._options.threads or host.usable_cores())
        from depthbatch.backends.cuda.device import copy_bandwidth, open_device

        return copy_bandwidth(open_device())

    def _drive(
        self,
        loaded: LoadedEngine,
        schedule: Schedule,
        tick: Callable[[], None],
        log: StepLog,
        records: dict[int, Record],
    ) -> None:
        engine, start = loaded.engine, time.monotonic()
        running: dict[int, Record] = {}  # oldest first

        def clock() -> float:
            return time.monotonic() - start

        def submit_due() -> None:
            for record, request in schedule.take_due(now := clock()):
                if isinstance(request, RequestError):
                    schedule.finish(record, now, "refused", str(request))
                else:
                    record.id, record.input_tokens = str(request.id), len(request.prompt)
                    records[request.id] = running[request.id] = record
                    engine.submit(request, start + record.scheduled)

        engine.listen = submit_due
        try:
            while not schedule.done:
                now = clock()
                submit_due()
                if engine.busy and not engine.idle_seconds:
                    output = engine.step()
                    log.add(now, now := clock(), output, len(running))
                    for finished in output.finished:
                        if finished.id in running:
                            _finish(schedule, running.pop(finished.id), finished, now)
                elif not schedule.done:
                    longest = engine.idle_seconds if engine.busy else LONGEST_SLEEP
                    time.sleep(max(0, min(schedule.next_due - clock(), longest, LONGEST_SLEEP)))
                while running and now - running[oldest := next(iter(running))].sent > self._timeout:
                    engine.abort(oldest)
                    error = f"timeout: not finished after {self._timeout:g} s"
                    schedule.finish(running.pop(oldest), now, "failed", error)
                tick()
        finally:
            engine.listen = lambda: None
            schedule.cancel_open(clock())
        for request_id in running:
            engine.abort(request_id)
        while engine.busy:
            engine.step()


def _finish(schedule: Schedule, record: Record, finished: protocol.Finished, now: float) -> None:
    record.timings = dataclasses.asdict(finished.timings)
    record.cached_tokens = finished.cached_tokens
    if finished.reason in ("stop", "length"):
        schedule.finish(record, now, "ok")
    elif finished.reason == "timeout":
        schedule.finish(record, now, "refused", "engine: it timed out in the queue")
    else:
        schedule.finish(record, now, "failed", f"engine: it finished with {finished.reason}")

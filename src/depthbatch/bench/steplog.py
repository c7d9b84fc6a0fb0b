"""An engine's steps, noted cheaply while a run lasts and worked out afterwards."""

import operator
from typing import Any

import numpy as np

from depthbatch.bench.limit import COUNTERS, Work
from depthbatch.bench.schedule import Record
from depthbatch.core.arrays import NO_INTS, Ints
from depthbatch.core.protocol import Output
from depthbatch.engine.build import LoadedEngine

_counters = operator.attrgetter(*COUNTERS)


class StepLog:
    def __init__(self, loaded: LoadedEngine) -> None:
        self._loaded = loaded
        self._times: list[tuple[float, float]] = []
        self._ids: list[Ints] = []
        self._depths: list[Ints] = []
        self._open: list[int] = []
        self._meters = [self._read_meters()]

    def _read_meters(self) -> list[tuple[float, ...]]:
        return [_counters(meter) for meter in self._loaded.stages.meters.values()]

    def add(self, began: float, ended: float, output: Output, open_requests: int) -> None:
        self._times.append((began, ended))
        self._ids.append(output.request_ids.copy())
        self._depths.append(output.depths.copy())
        self._open.append(open_requests)
        self._meters.append(self._read_meters())

    def settle(
        self, records: dict[int, Record], width: int | None, bandwidth: float
    ) -> dict[str, Any]:
        """Give each record its tokens' times. Returns the work of all steps, and of decoding."""
        began, ended = np.reshape(self._times, (-1, 2)).T
        ids, depths = (np.concatenate([NO_INTS, *column]) for column in (self._ids, self._depths))
        steps = np.repeat(np.arange(len(began)), [len(each) for each in self._ids])
        order = np.argsort(ids, kind="stable")
        ids, depths, steps = ids[order], depths[order], steps[order]
        slots_read = np.zeros(len(began), np.int64)
        decoding = np.array(self._open, int) >= (width or 0)
        for request_id, record in records.items():
            own = slice(*np.searchsorted(ids, [request_id, request_id + 1]))
            # With speculation a step may give several tokens, which a server sends as one chunk.
            record.arrivals.extend(ended[np.unique(steps[own])].tolist())
            record.output_tokens = len(steps[own])
            # Each loop behind a token attends to all the positions before it.
            context = (record.input_tokens or 0) + np.arange(record.output_tokens)
            for group in self._loaded.layout.groups:
                seen = np.minimum(context, group.shape.window or context)
                np.add.at(slots_read, steps[own], seen * (depths[own] if group.shape.looped else 1))
            first = record.arrivals[0] if record.arrivals else record.ended
            decoding[slice(*np.searchsorted(ended, [record.sent, first], side="right"))] = False

        meters, counts = self._loaded.stages.meters, np.diff(self._meters, axis=0)

        def work(chosen: Any) -> dict[str, Any]:
            stages = {
                name: {"weight_bytes": meter.weight_bytes, "passes": int(passes)}
                | {"rows": int(rows), "seconds": float(seconds), "expert_bytes": int(experts)}
                for (name, meter), (passes, rows, seconds, experts) in zip(
                    meters.items(), counts[chosen].sum(axis=0), strict=True
                )
            }
            cache_bytes = int(slots_read[chosen].sum()) * self._loaded.unit_bytes.slot
            seconds = float((ended - began)[chosen].sum())
            return Work(seconds, stages, cache_bytes, bandwidth).figures()

        return {"all": work(slice(None)), "decode": work(decoding)}

"""Puts `Placement` behind Ray Serve's routing hooks. It runs in the front's process."""

import time
from collections import defaultdict
from typing import Any
from weakref import WeakValueDictionary

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from depthbatch.replicas.messages import Call
from depthbatch.replicas.placement import Placement

_TRIES = 4  # Ray probes a replica that has been idle, and doubles its patience at each try


class PrefixRouter(RequestRouter):
    def initialize_state(self, **settings: Any) -> None:
        self._placement = Placement(settings["seats"])
        # Weak, since Ray reports no end for a call that is cancelled just as it is routed.
        self._open: defaultdict[str, WeakValueDictionary[str, Call]]
        self._open = defaultdict(WeakValueDictionary)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        call: Call = pending_request.args[0]
        call.age = time.monotonic() - call.began
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        if call.only in replicas:
            return [[replicas[call.only]]]
        for gone in self._open.keys() - replicas:
            del self._open[gone]
        usable = replicas.keys() - call.avoid
        self._placement.keep_only(usable)
        loads = {name: len(self._open[name]) for name in usable or replicas}
        chosen = self._placement.choose(call.marks, loads)
        # Counted at once, or every request of a burst would see the same loads.
        self._release(pending_request.metadata.internal_request_id)
        self._open[chosen][pending_request.metadata.internal_request_id] = call
        return [[replicas[chosen]]] * _TRIES + [[replicas[name] for name in loads]]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        call, key = pending_request.args[0], pending_request.metadata.internal_request_id
        self._placement.remember(replica_id.unique_id, call.marks)
        if self._release(key):  # the chosen one may not have answered
            self._open[replica_id.unique_id][key] = call

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._open[replica_id.unique_id].pop(internal_request_id, None)

    def _release(self, key: str) -> bool:
        return any(calls.pop(key, None) for calls in self._open.values())

"""Watches the hub, and keeps all that the routes show."""

from collections.abc import Callable, Mapping

from depthbatch.engine.messages import Load, Step
from depthbatch.server.observe.counts import Counts
from depthbatch.server.observe.journal import RecentRecords
from depthbatch.server.observe.pulse import Pulse
from depthbatch.server.observe.recording import make_record
from depthbatch.server.observe.steps import RecentSteps
from depthbatch.server.service import Service
from depthbatch.server.visit import Visit
from depthbatch.text.choice import Choice
from depthbatch.timeline.record import Record


class Observer:
    def __init__(
        self,
        service: Service,
        journal: RecentRecords,
        with_text: bool,
        on_record: Callable[[Visit, Record], None] = lambda visit, record: None,
    ) -> None:
        self.service, self.journal = service, journal
        self._with_text, self._on_record = with_text, on_record
        self.counts, self.steps = Counts(), RecentSteps()
        self.pulse = Pulse(lambda: (self.load.busy_seconds, self.counts.total("output_tokens")))

    @property
    def load(self) -> Load:
        return self.service.hub.engine.load

    def on_step(self, step: Step, choices: Mapping[int, Choice]) -> None:
        self.counts.add_tokens(step.output, choices)
        self.steps.add(step, choices)

    def on_end(self, visit: Visit) -> None:
        self.counts.forget(visit.choices)
        record = make_record(visit, self.service.model_name, self._with_text)
        self._on_record(visit, record)
        self.journal.add(record)
        self.counts.add_record(record)

"""Watches the hub, and keeps all that the routes show."""

from collections.abc import Mapping

from depthbatch.engine.messages import Load, Step
from depthbatch.server.observe.counts import Counts
from depthbatch.server.observe.journal import Journal
from depthbatch.server.observe.pulse import Pulse
from depthbatch.server.observe.recording import make_record
from depthbatch.server.observe.steps import RecentSteps
from depthbatch.server.site import Site
from depthbatch.server.visit import Visit
from depthbatch.text.choice import Choice
from depthbatch.timeline.logfiles import log_folder


class Observer:
    def __init__(self, site: Site) -> None:
        self.site = site
        limit_bytes = site.options.request_log_mb << 20
        self.journal = Journal(log_folder(site.state_dir), limit_bytes, site.options.log_stdout)
        self.counts, self.steps = Counts(), RecentSteps()
        self.pulse = Pulse(lambda: (self.load.busy_seconds, self.counts.total("output_tokens")))

    @property
    def load(self) -> Load:
        return self.site.hub.engine.load

    def on_step(self, step: Step, choices: Mapping[int, Choice]) -> None:
        self.counts.add_tokens(step.output, choices)
        self.steps.add(step, choices)

    def on_end(self, visit: Visit) -> None:
        self.counts.forget(visit.choices)
        record = make_record(visit, self.site.model_name, self.site.options.log_text)
        self.journal.add(record)
        self.counts.add_record(record)

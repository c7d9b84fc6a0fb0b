"""The metrics of all replicas as one page, with a `replica` label."""

from collections.abc import Mapping
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families


def merge_metrics(pages: Mapping[str, bytes]) -> bytes:
    families: dict[str, Metric] = {}
    for replica, page in pages.items():
        for own in text_string_to_metric_families(page.decode()):
            family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
            for sample in own.samples:
                family.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
    return generate_latest(SimpleNamespace(collect=families.values))

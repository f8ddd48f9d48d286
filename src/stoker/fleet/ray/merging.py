"""One answer from every replica's figures."""

from collections.abc import Iterable, Mapping
from dataclasses import fields

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector, CollectorRegistry

from stoker.engine.stats import Stats
from stoker.server.http.bodies import Json

_TOTALS = ("requests", "failures", "resident_bytes", "budget_bytes")
_MODEL_TOTALS = (*(each.name for each in fields(Stats)), "loads", "awaiting_load", "share_bytes")


def merge_stats(bodies: Mapping[str, bytes]) -> bytes:
    """Totals, in the form of one server's, and each replica's own under `replicas`."""
    reports = {name: msgspec.json.decode(body, type=Json) for name, body in bodies.items()}
    each = list(reports.values())
    models = zip(*(report["models"] for report in each), strict=True)
    recent = sorted((row for report in each for row in report.pop("recent")), key=lambda row: row["time"])
    merged = _summed(each, _TOTALS) | {"models": [_summed(list(copies), _MODEL_TOTALS) for copies in models]}
    return msgspec.json.encode(merged | {"recent": recent, "replicas": reports})


def merge_metrics(bodies: Mapping[str, bytes]) -> bytes:
    """Every sample, with a `replica` label."""
    families: dict[str, Metric] = {}
    for name, body in bodies.items():
        for family in text_string_to_metric_families(body.decode()):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += (each._replace(labels=each.labels | {"replica": name}) for each in family.samples)

    class Merged(Collector):
        def collect(self) -> Iterable[Metric]:
            return families.values()

    registry = CollectorRegistry()
    registry.register(Merged())
    return generate_latest(registry)


def _summed(reports: list[Json], names: Iterable[str]) -> Json:
    counted = (name for name in names if reports[0].get(name) is not None)
    return reports[0] | {name: sum(report[name] or 0 for report in reports) for name in counted}

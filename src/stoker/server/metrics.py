"""Prometheus's view of the pool and the ledger. Nothing is counted here."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from stoker.server.ledger import SECONDS, RequestLedger
from stoker.server.pool import Pool

# By the name in an entry's report: the metric's name, and its help.
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached or computed."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that came from the prefix cache."),
    "generated_tokens": ("generated_tokens", "Generated tokens."),
    "drafted_tokens": ("drafted_tokens", "Tokens guessed by speculation."),
    "accepted_tokens": ("accepted_tokens", "Guessed tokens that were right."),
    "preemptions": ("preemptions", "Sequences put back in the queue for want of cache."),
    "compute_seconds": ("compute_seconds", "Time spent in steps."),
    "loads": ("model_loads", "Times that the model was loaded."),
}
_GAUGES = {
    "loaded": ("model_loaded", "1 if the model is in memory."),
    "running": ("sequences_running", "Sequences being computed."),
    "waiting": ("sequences_waiting", "Sequences in the engine's queue."),
    "awaiting_load": ("requests_awaiting_load", "Requests that wait for the model to load."),
    "cache_used_bytes": ("cache_used_bytes", "KV cache that holds tokens."),
    "cache_idle_bytes": ("cache_idle_bytes", "The part of that which only idle prefixes hold."),
    "cache_total_bytes": ("cache_total_bytes", "The most that the KV cache may take."),
}
_STAGES = {
    "request": "From a request's arrival to its last byte.",
    "queue": "Waiting in the engine's queue.",
    "prefill": "Computing the prompt.",
    "time_to_first_token": "Loading, queue and prefill.",
    "time_per_output_token": "A request's mean time between tokens.",
}


class _ServerCollector(Collector):
    def __init__(self, pool: Pool, ledger: RequestLedger) -> None:
        self._pool, self._ledger = pool, ledger

    def collect(self) -> Iterator[Metric]:
        reports = [entry.report() for entry in self._pool.entries]
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for field, (name, about) in table.items():
                family = kind(f"stoker_{name}", about, labels=["model"])
                for report in reports:
                    family.add_metric([report["name"]], report[field])
                yield family

        labels = ["model", "route", "status"]
        requests = CounterMetricFamily("stoker_requests", "Requests to a model, and refusals.", labels=labels)
        for values, count in self._ledger.requests.items():
            requests.add_metric([str(each) for each in values], count)
        yield requests

        bounds = [*(str(float(bound)) for bound in SECONDS), "+Inf"]
        stages = {
            s: HistogramMetricFamily(f"stoker_{s}_seconds", text, labels=["model"]) for s, text in _STAGES.items()
        }
        for (stage, model), times in self._ledger.times.items():
            stages[stage].add_metric([model], list(zip(bounds, accumulate(times.counts), strict=True)), times.total)
        yield from stages.values()


def exposition(pool: Pool, ledger: RequestLedger) -> Response:
    registry = CollectorRegistry()
    registry.register(_ServerCollector(pool, ledger))
    ProcessCollector(registry=registry)
    return Response(generate_latest(registry), headers={"content-type": CONTENT_TYPE_LATEST})

"""What /metrics tells Prometheus."""

from typing import Any, Callable

import prometheus_client as prometheus

from allennlp_t5heads.decoding.scheduler import Scheduler

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    def __init__(self, scheduler: Scheduler, count_requests: Callable[[], int]) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def make(kind: Any, name: str, meaning: str, *labels: str, **keys: Any) -> Any:
            return kind(f"t5heads_{name}", meaning, labels, registry=registry, **keys)

        gauge, counter, histogram = prometheus.Gauge, prometheus.Counter, prometheus.Histogram
        make(gauge, "requests_in_progress", "Requests accepted").set_function(count_requests)
        make(gauge, "queue_size", "Texts or sentences that wait to join the batch").set_function(
            lambda: max(0, len(scheduler) - len(scheduler.running))
        )
        make(gauge, "batch_size", "Texts or sentences being searched").set_function(
            lambda: len(scheduler.running)
        )
        self.steps = make(histogram, "step_batch_size", "Texts in each step", buckets=_SIZES)
        self.requests = make(counter, "requests", "Requests; 499 is cancelled", "path", "status")
        self.source_tokens = make(counter, "source_tokens", "Tokens of accepted sources")
        self.generated_tokens = make(counter, "generated_tokens", "Tokens of outputs")
        self.first_token = make(
            histogram, "first_token_seconds", "From arrival to the first step", buckets=_SECONDS
        )
        self.duration = make(
            histogram, "request_seconds", "From arrival to the whole answer", buckets=_SECONDS
        )

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

"""Prometheus metrics. No label value comes from a request, so their number is bounded."""

import math
from collections import deque
from collections.abc import Callable, Sequence

import polars as pl
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from yeasayer.commands.judge.analysis.drift import DriftMonitor
from yeasayer.commands.judge.analysis.verdicts import build_null_verdicts
from yeasayer.commands.judge.result import Verdict
from yeasayer.commands.serve.responses import get_outcome
from yeasayer.repairs.rule_file import Percentiles

# Over all rows since startup, a recent shift would be diluted by the earlier rows.
DRIFT_WINDOW_ROWS = 1000
# By metric name: the field of `DistributionShift`, and the help text.
_DRIFT_GAUGES = {
    "drift_distance": ("distance", "Kolmogorov-Smirnov distance from the fitted margins."),
    "drift_above_median": ("above_median", "Fraction of margins above the fitted median."),
    "drift_detected": ("clear", "1 if the distance is large and statistically significant."),
}


class Metrics:
    """The metrics of one server, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "yeasayer_requests", "Responses.", ["route", "status"], registry=registry
        )
        self._request_seconds = Histogram(
            "yeasayer_request_seconds", "Latency, with queueing.", ["route"], registry=registry
        )
        self._rows = Counter(
            "yeasayer_rows", "Judged rows.", ["judge", "outcome"], registry=registry
        )
        self._batch_rows = Histogram(
            "yeasayer_batch_rows",
            "Rows in a batch.",
            ["judge"],
            buckets=[2**exponent for exponent in range(11)],
            registry=registry,
        )
        self._queue_rows = Gauge(
            "yeasayer_queue_rows", "Rows that wait for a batch.", ["judge"], registry=registry
        )
        self._drift_gauges = {
            field: Gauge(f"yeasayer_{name}", help_text, ["judge"], registry=registry)
            for name, (field, help_text) in _DRIFT_GAUGES.items()
        }
        self._margin_windows: dict[str, tuple[Percentiles, deque[float]]] = {}

    def add_judge(
        self, name: str, fitted_margins: Percentiles, get_queued_row_count: Callable[[], int]
    ) -> None:
        self._queue_rows.labels(name).set_function(get_queued_row_count)
        self._margin_windows[name] = fitted_margins, deque(maxlen=DRIFT_WINDOW_ROWS)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._request_seconds.labels(route).observe(seconds)

    def record_batch(self, name: str, row_count: int) -> None:
        self._batch_rows.labels(name).observe(row_count)

    def record_verdicts(self, name: str, verdicts: Sequence[Verdict], drift_field: str) -> None:
        _, margins = self._margin_windows[name]
        values = (getattr(verdict, drift_field) for verdict in verdicts)
        margins.extend(value for value in values if value is not None)
        for verdict in verdicts:
            self._rows.labels(name, get_outcome(verdict)).inc()

    def update_drift(self) -> None:
        """Set the drift gauges from the latest margins, or to NaN if there are none."""
        no_verdicts = build_null_verdicts([], "invalid", "")
        for name, (fitted_margins, margins) in self._margin_windows.items():
            monitor = DriftMonitor(fitted_margins)
            monitor.update(no_verdicts, pl.Series([*margins], dtype=pl.Float64))
            shift = monitor.shift
            for field, gauge in self._drift_gauges.items():
                gauge.labels(name).set(math.nan if shift is None else getattr(shift, field))

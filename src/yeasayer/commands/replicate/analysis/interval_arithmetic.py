"""Conservative interval arithmetic: a result covers all values that its operands allow."""

from collections.abc import Callable, Iterable, Sequence

from yeasayer.core.records import Estimate


def make_point_estimate(value: float | None) -> Estimate | None:
    return None if value is None else Estimate(value=value)


def subtract_estimates(first: Estimate | None, second: Estimate | None) -> Estimate | None:
    if first is None or second is None or first.value is None or second.value is None:
        return None
    value = first.value - second.value
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return Estimate(value=value, reason=first.reason or second.reason)
    return Estimate(value=value, low=first.low - second.high, high=first.high - second.low)


def compute_absolute_estimate(estimate: Estimate) -> Estimate:
    if estimate.value is None:
        return estimate
    if estimate.low is None or estimate.high is None:
        return Estimate(value=abs(estimate.value), reason=estimate.reason)
    low, high = estimate.low, estimate.high
    return Estimate(value=abs(estimate.value), low=max(low, -high, 0), high=max(-low, high))


def compute_extremum(
    reducer: Callable[[Iterable[float]], float], estimates: Sequence[Estimate]
) -> Estimate | None:
    """Apply `reducer`, `min` or `max`. A bound is None if any of `estimates` lacks it."""
    if not estimates or any(estimate.value is None for estimate in estimates):
        return None

    def reduce_field(field: str) -> float | None:
        values = [getattr(estimate, field) for estimate in estimates]
        return None if None in values else reducer(values)

    reason = next((estimate.reason for estimate in estimates if estimate.reason), None)
    return Estimate(
        value=reduce_field("value"),
        low=reduce_field("low"),
        high=reduce_field("high"),
        reason=reason,
    )

"""The first estimate of the remaining time is close to the truth."""

import numpy as np
import pytest

from yeasayer.reporting import progress
from yeasayer.reporting.progress import RemainingTimeEstimator, TerminalProgress

LOADING_SECONDS = 300


def simulate_updates(reply_lengths, slot_count):
    """Return the finished count after each one-second pass of a continuous batch."""
    free_times, finish_times = np.zeros(slot_count, dtype=int), []
    for length in reply_lengths:
        slot = free_times.argmin()
        free_times[slot] += length
        finish_times.append(free_times[slot])
    return np.bincount(finish_times)[1:].cumsum()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("shape", "mean_length"), [(100, 1), (20, 16), (4, 200), (1, 50)])
def test_first_estimate_is_close_despite_loading_and_unfinished_replies(shape, mean_length, seed):
    lengths = np.random.default_rng(seed).gamma(shape, mean_length / shape, 4000).astype(int) + 1
    counts = simulate_updates(lengths, slot_count=128)
    estimator = RemainingTimeEstimator(len(lengths))
    estimates = [
        estimator.estimate_seconds(LOADING_SECONDS + index, count)
        for index, count in enumerate(counts)
    ]
    index, seconds = next(item for item in enumerate(estimates) if item[1] is not None)
    assert index < len(counts) / 4
    assert 0.5 < seconds / (len(counts) - index) < 2
    assert None not in estimates[index:]


def test_log_gives_the_percentage_and_then_the_remaining_time(monkeypatch, capsys):
    times = iter([0, 100, 130, 160, 190, 220])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": times.__next__}))
    with TerminalProgress().track_stage("Running", 100) as advance:
        for _ in range(4):
            advance(10)
    assert capsys.readouterr().err.splitlines() == [
        "Running: 10%",
        "Running: 20%",
        "Running: 30%",
        "Running: 40%, 0:03:00 left",
    ]

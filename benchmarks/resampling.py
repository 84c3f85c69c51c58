"""Paired group resamples against a loop over `roc_auc_score`: `python -m benchmarks.resampling`."""

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.timing import measure_median_times
from yeasayer.stats.bootstrap import ClusterBootstrap

TARGET_SPEEDUP = 50


def main():
    labels, groups = np.arange(1200) % 2 == 0, np.arange(1200) // 40
    margin, probe = labels * [[1.5], [2.5]] + np.random.default_rng(0).normal(size=(2, 1200))
    counts = ClusterBootstrap(groups, labels, seed=0).weights[groups].astype(int)

    def run_yeasayer():
        bootstrap = ClusterBootstrap(groups, labels, seed=0)
        return (bootstrap.resample_auc(probe) - bootstrap.resample_auc(margin)).replicates

    def run_sklearn():
        resamples = (np.repeat(np.arange(len(labels)), column) for column in counts.T)
        return [
            roc_auc_score(labels[rows], probe[rows]) - roc_auc_score(labels[rows], margin[rows])
            for rows in resamples
        ]

    (seconds, replicates), (baseline_seconds, expected) = measure_median_times(
        [run_yeasayer, run_sklearn], 3
    )
    error = np.abs(replicates - expected).max()
    print(
        f"{len(replicates):,} paired resamples of 1,200 trials: "
        f"{seconds:.3f} s against {baseline_seconds:.2f} s"
    )
    print(
        f"  {baseline_seconds / seconds:.0f} times as fast (target {TARGET_SPEEDUP}); "
        f"largest difference {error:.1e}"
    )
    raise SystemExit(bool(error > 1e-9 or baseline_seconds / seconds < TARGET_SPEEDUP))


if __name__ == "__main__":
    main()

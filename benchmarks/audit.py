"""A full audit with controls, against a script of other tools: `python -m benchmarks.audit`.

The script runs inference with anyjev, encodes with sentence-transformers, fits scikit-learn on each
core and resamples with `roc_auc_score`. It receives yeasayer's prompts, folds and text features.
yeasayer's time also covers storage, repairs, permutation tests, transfer and the report.
"""

import argparse
import logging
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
from anyjev.backends.hf import HFBackend
from joblib import cpu_count, parallel_config
from sentence_transformers import SentenceTransformer
from sklearn.metrics import roc_auc_score

import yeasayer
from benchmarks import peers, probes
from benchmarks.peers import AGREEMENT_TOLERANCE, MODEL
from benchmarks.timing import measure_median_times
from yeasayer.core.options import DEFAULT_ENCODER
from yeasayer.core.task import Task
from yeasayer.evaluation import text_features
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.stats.bootstrap import RESAMPLE_COUNT
from yeasayer.tasks.variants import remove_contexts, shuffle_contexts

TARGET_SPEEDUP = 2.5


def run_yeasayer(model, task):
    with TemporaryDirectory() as out:
        result = yeasayer.audit(model, task, max_new_tokens=0, out=out, progress=False)
    return result.table["margin"].to_numpy(), result.ladder.probe.auc.value


def run_peer_script(run_peer, prompts, task: Task, plan: EvaluationPlan):
    outputs = [run_peer(peer_prompts) for peer_prompts in prompts]
    claims, contexts = task.get_claims(), task.get_column(task.context)
    encoder = SentenceTransformer(DEFAULT_ENCODER, device="cpu")
    vectors = (encoder.encode(texts, show_progress_bar=False) for texts in (claims, contexts))
    full_texts = [*map("\n".join, zip(contexts, claims, strict=True))]
    features = [
        *([*np.moveaxis(states, 1, 0).copy()] for _, states in outputs),
        [
            text_features.compute_ngram_features(claims),
            text_features.compute_ngram_features(full_texts),
        ],
        [text_features.compute_overlap_features(claims, contexts)],
        [text_features.compute_encoder_features(*vectors)],
        [text_features.compute_difficulty_features(task)],
    ]
    margins, labels = outputs[0][0], plan.labels
    # Sparse features are converted to dense, which is faster at this size.
    dense_features = [
        [getattr(matrix, "toarray", matrix.copy)() for matrix in matrices] for matrices in features
    ]
    scores = [
        probes.run_sklearn_nested(matrices, labels, plan.folds, {"solver": "lbfgs"})[0]
        for matrices in dense_features
    ]
    group_rows = [np.flatnonzero(plan.groups == group) for group in range(plan.group_count)]
    for sampled_groups in np.random.default_rng(0).integers(
        len(group_rows), size=(RESAMPLE_COUNT, len(group_rows))
    ):
        rows = np.concatenate([group_rows[group] for group in sampled_groups])
        for trial_scores in (margins, *scores):
            roc_auc_score(labels[rows], trial_scores[rows])
    return margins, roc_auc_score(labels, scores[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--task", default="maze-easy", choices=("maze-easy", "maze-hard", "logic"))
    parser.add_argument("--trials", type=int, default=130)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    task = yeasayer.load_task(options.task, limit=options.trials)
    plan = EvaluationPlan.from_task(task, 0)
    backend = HFBackend(options.model, device="cpu", dtype="float32")
    model = backend.model, backend.tokenizer
    shuffled = shuffle_contexts(task, plan.folds.outer.tolist(), 0)
    prompts = [
        peers.render_prompts(variant, backend.tokenizer)
        for variant in (task, remove_contexts(task), shuffled)
    ]
    warm_up = yeasayer.collect(model, replace(task, trials=task.trials[:2]), states=False)
    answer_ids = peers.get_answer_ids(warm_up.setup.source)
    settings = {
        size: partial(peers.run_anyjev_hidden_states, backend, answer_ids, size) for size in (1, 8)
    }
    run_peer = settings[peers.select_fastest_setting(settings, prompts[0][:8])]
    with parallel_config("loky", n_jobs=cpu_count(), inner_max_num_threads=1):
        functions = [
            partial(run_yeasayer, model, task),
            partial(run_peer_script, run_peer, prompts, task, plan),
        ]
        (seconds, result), (baseline_seconds, baseline_result) = measure_median_times(
            functions, options.repeats
        )
    error = np.abs(result[0] - baseline_result[0]).max()
    print(
        f"{options.task}, {len(task.trials)} trials: "
        f"{seconds:.1f} s against {baseline_seconds:.1f} s, "
        f"{baseline_seconds / seconds:.2f} times as fast (target {TARGET_SPEEDUP}). "
        f"Margins differ by {error:.1e}; "
        f"probe AUC {result[1]:.3f} against {baseline_result[1]:.3f}."
    )
    raise SystemExit(
        not (error < AGREEMENT_TOLERANCE and baseline_seconds / seconds >= TARGET_SPEEDUP)
    )


if __name__ == "__main__":
    main()

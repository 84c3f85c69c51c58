"""Compare the recommended repair with brier's hidden-state head, on BANKING77's commonest intents.

Each side loads the model, fits on the same labelled rows, and classifies the same test rows.
"""

import argparse
import sys
import time
from itertools import batched
from pathlib import Path

import brier
import numpy as np
import polars as pl
from brier.backends.hf import HFBackend

import yeasayer

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
INTENT_COUNT, LABEL_COUNT = 20, 300
# brier's own question for this task.
QUESTION = "Which intent best describes this customer message?"
MAX_TIME_RATIO = 0.5


def load_rows(path, test_count):
    """Return (intents, training rows, test rows), drawn at random from the commonest intents."""
    rows = pl.read_csv(path).unique("text", keep="first", maintain_order=True)
    counts = rows["category"].value_counts().sort("count", "category", descending=[True, False])
    intents = counts["category"][:INTENT_COUNT].to_list()
    rows = rows.filter(pl.col("category").is_in(intents)).sample(
        LABEL_COUNT + test_count, shuffle=True, seed=0
    )
    return intents, rows[:LABEL_COUNT], rows[LABEL_COUNT:]


def run_brier(intents, training_rows, test_rows):
    question = brier.Choice(QUESTION, intents, name="intent")
    decider = brier.Decider(HFBackend(MODEL, device="cpu"))
    decider.fit_head(training_rows["text"].to_list(), question, training_rows["category"].to_list())
    return [
        decisions["intent"].answer
        for texts in batched(test_rows["text"], decider.max_batch, strict=False)
        for decisions in decider.decide_batch(list(texts), [question], "L2")
    ]


def predict_classes(result, repair, rows):
    return yeasayer.Judge(result, repair=repair).predict(rows.select("text"))


def run_yeasayer(intents, training_rows, test_rows, out):
    result = yeasayer.audit(
        MODEL, training_rows, label="category", answers=intents, device="cpu", out=out
    )
    print(result.summary(verbose=True))
    # The probe is the repair that compares with brier's head. It counts toward our time.
    is_correct = predict_classes(result, "probe", test_rows) == test_rows["category"].to_numpy()
    print(f"The repair probe: {is_correct.mean():.1%} correct")
    return predict_classes(result, result.recommendation.repair, test_rows)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.classes", description=__doc__)
    parser.add_argument("data", type=Path, help="BANKING77's train.csv")
    parser.add_argument("--test-rows", type=int, default=200)
    parser.add_argument("--out", type=Path, help="a new directory for the audit")
    options = parser.parse_args()
    if options.out and options.out.exists():
        parser.error("--out must not exist, because its cached outputs would not be timed")
    data = load_rows(options.data, options.test_rows)
    correct, seconds = {}, {}
    for name, run in (
        ("brier", lambda: run_brier(*data)),
        ("yeasayer", lambda: run_yeasayer(*data, options.out)),
    ):
        start, cpu_start = time.perf_counter(), time.process_time()
        correct[name] = np.array(run()) == data[2]["category"].to_numpy()
        seconds[name] = time.process_time() - cpu_start
        print(
            f"{name}: {correct[name].mean():.1%} correct in {seconds[name]:.0f} s of CPU time "
            f"({time.perf_counter() - start:.0f} s elapsed)",
            flush=True,
        )
    difference = correct["yeasayer"].astype(int) - correct["brier"]
    time_ratio = seconds["yeasayer"] / seconds["brier"]
    standard_error = difference.std(ddof=1) / np.sqrt(len(difference))
    print(
        f"Accuracy difference: {100 * difference.mean():+.1f} points, standard error "
        f"{100 * standard_error:.1f}. CPU time ratio: {time_ratio:.2f}."
    )
    return int(difference.mean() < 0 or time_ratio > MAX_TIME_RATIO)


if __name__ == "__main__":
    sys.exit(main())

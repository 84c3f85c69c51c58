"""Synthetic tasks and outputs with a known ground truth, which require no model."""

import numpy as np

from yeasayer.commands.audit.analysis.pipeline import analyze_collection
from yeasayer.core.arrays import ArrayHiddenStates
from yeasayer.core.collection import Collection, InferenceSettings
from yeasayer.core.configs import AnalysisConfig
from yeasayer.core.outputs import LAST_INPUT, OutputBatch
from yeasayer.core.progress import Progress
from yeasayer.core.prompt import Prompt
from yeasayer.core.task import Task, Trial


def make_balanced_labels(group_count=60, group_size=20):
    """Return alternating labels, the same labels as signs (+1 or -1), and each trial's group."""
    labels = np.arange(group_count * group_size) % 2 == 0
    return labels, np.where(labels, 1.0, -1.0), np.arange(group_count * group_size) // group_size


def make_synthetic_states(signal, rng, layers=3, dimensions=8):
    """Return Gaussian noise with `signal` added to dimension 0 of the middle layer."""
    states = rng.normal(size=(len(signal), layers, dimensions))
    states[:, layers // 2, 0] += signal
    return states


def make_random_texts(count, rng):
    return [" ".join(f"w{word_id}" for word_id in rng.integers(30, size=4)) for _ in range(count)]


def make_synthetic_task(labels, groups, families=None, roles=None, **columns):
    trials = tuple(
        Trial(
            f"t{index}",
            f"g{groups[index]}",
            bool(labels[index]),
            {name: str(values[index]) for name, values in columns.items()},
            None if families is None else families[index],
        )
        for index in range(len(labels))
    )
    role_columns = {role: role for role in ("context", "candidate") if role in columns}
    prompt = Prompt(" ".join(f"{{{role}}}" for role in role_columns))
    return Task("planted", trials, prompt, **role_columns, **(roles or {}))


def make_synthetic_outputs(margins=None, texts=None, states=None, **columns):
    if margins is not None:
        columns |= {"log_positive": -np.logaddexp(0, -margins)}
        columns |= {"log_negative": -np.logaddexp(0, margins)}
    if texts is not None:
        columns["text"] = list(texts)
    arrays = {} if states is None else {LAST_INPUT: ArrayHiddenStates(states)}
    return OutputBatch(OutputBatch.from_columns(**columns).table, arrays)


def analyze_outputs(task, outputs, variants=None, **options):
    collection = Collection(task, outputs, InferenceSettings(source={}), variants or {})
    return analyze_collection(collection, Progress(), AnalysisConfig(**options))

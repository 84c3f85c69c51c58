"""Compute steering directions, using training trials only."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from yeasayer.commands.steer.result import RANDOM_CONTROL_NAMES, SteeringSetting
from yeasayer.core.arrays import Bools, Floats, HiddenStates
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import HEADS, LAST_INPUT, READOUT, OutputBatch
from yeasayer.core.progress import Progress
from yeasayer.core.steering import ActivationEdit, Steering
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.probes.logistic import fit_logistic
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.stats.auc import compute_auc

# Li et al. steer 48 of 1,024 heads.
STEERED_HEAD_FRACTION = 48 / 1024
# Minimum frequency of either answer for fitting a probe to the model's predictions.
MIN_ANSWER_FRACTION = 0.1
# A spread below this fraction of the states' norm is rounding error.
_MIN_RELATIVE_SPREAD = 1e-5


@dataclass(frozen=True)
class Direction:
    """A steering direction, stored as its edits at strength 1.

    Attributes:
        head_count: The number of equal slices of each edit whose norms a random control preserves.
        overwritten_probe: The weights and intercept of a coordinate that the edit overwrites.
    """

    edits: tuple[ActivationEdit, ...]
    head_count: int = 1
    overwritten_probe: tuple[Floats, float] | None = None

    def to_steering(self, strength: float) -> Steering:
        if self.overwritten_probe is None:
            return Steering(tuple(replace(edit, bias=strength) for edit in self.edits))
        [edit], (weights, intercept) = self.edits, self.overwritten_probe
        assert edit.read is not None
        # Below strength 1 the old coordinate is only partly removed, so strength 0 is the identity.
        removal_fraction = min(abs(strength), 1.0)
        read_weights, bias = (
            strength * edit.read - removal_fraction * weights,
            strength * edit.bias - removal_fraction * intercept,
        )
        return Steering((replace(edit, read=read_weights, bias=bias),))

    def sample_random_control(self, rng: np.random.Generator) -> Direction:
        """Return a random direction with the same displacement norm per trial and site."""

        def randomize_edit(edit: ActivationEdit) -> ActivationEdit:
            slices = edit.write.reshape(self.head_count, -1)
            norms = np.linalg.norm(slices, axis=1, keepdims=True)
            noise = rng.standard_normal(edit.write.shape).reshape(self.head_count, -1)
            return replace(edit, write=(_normalize_vectors(noise) * norms).ravel())

        return replace(self, edits=tuple(map(randomize_edit, self.edits)))


@dataclass
class DirectionSet:
    layer: int
    unit: float
    probe_weights: Floats
    by_name: dict[str, Direction] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    heads: list[tuple[int, int]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def build_steerings(
        self, settings: Collection[SteeringSetting], seed: int
    ) -> dict[SteeringSetting, Steering]:
        """Build the steering for each of `settings` whose direction is available."""
        control_sources = {
            RANDOM_CONTROL_NAMES[name]: direction for name, direction in self.by_name.items()
        }
        steerings = {}
        for setting in settings:
            name, strength, draw = setting
            if name in self.by_name:
                steerings[setting] = self.by_name[name].to_steering(strength)
            elif name in control_sources:
                rng = np.random.default_rng([seed, zlib.crc32(name.encode()), draw])
                steerings[setting] = (
                    control_sources[name].sample_random_control(rng).to_steering(strength)
                )
        return steerings


def find_directions(
    outputs: OutputBatch,
    plan: EvaluationPlan,
    names: Collection[str],
    layer: int | None,
    head_count: int,
    progress: Progress,
) -> DirectionSet:
    """Compute the directions in `names` at `layer`, or at the best probe layer if it is None.

    `head_count` is the number of attention heads in a block.
    """
    hidden_states, labels = outputs.arrays[LAST_INPUT], plan.labels
    layer = _select_layer(hidden_states, plan, progress) if layer is None else layer
    states = hidden_states.get_layer(layer).astype(np.float64)
    unit = float(np.sqrt(states.var(axis=0).sum()))
    if unit <= _MIN_RELATIVE_SPREAD * np.linalg.norm(states[0]):
        raise InputError(
            f"Hidden states at layer {layer} are identical for all prompts, so no direction can "
            "be computed there. Choose a later --layer."
        )
    label_weights, label_intercept = _fit_hyperplane(states, labels)
    result = DirectionSet(layer, unit, label_weights)

    def build_constant_direction(vector: Floats) -> Direction:
        return Direction((ActivationEdit("state", layer, unit * _normalize_vectors(vector)),))

    for name in names:
        if name == "probe":
            direction = build_constant_direction(label_weights)
        elif name == "mean_difference":
            direction = build_constant_direction(_compute_mean_difference(states, labels))
        elif name == "heads":
            result.heads = _select_heads(outputs.arrays[HEADS], head_count, plan, progress)
            direction = _build_head_direction(
                outputs.arrays[HEADS], head_count, result.heads, labels
            )
        elif name == "kappa":
            prediction = _fit_hyperplane(states, _binarize_margins(outputs, result.notes))
            edit = ActivationEdit("state", layer, prediction[0], label_weights, label_intercept)
            direction = Direction((edit,), overwritten_probe=prediction)
        elif READOUT in outputs.arrays:
            direction = build_constant_direction(
                outputs.arrays[READOUT].get_layer(0).mean(axis=0, dtype=np.float64)
            )
        else:
            result.skipped[name] = "no one vector of the output layer decides between the answers"
            continue
        if any(edit.write.any() for edit in direction.edits):
            result.by_name[name] = direction
        else:
            result.skipped[name] = "the training trials do not differ along any direction for it"
    return result


def _select_layer(hidden_states: HiddenStates, plan: EvaluationPlan, progress: Progress) -> int:
    """Select the best probe layer. Layer 0 is the last token's embedding, which rarely varies."""
    layers = range(1, hidden_states.shape[1])
    with progress.track_stage("Choosing the layer", len(layers)) as advance:
        loaders = [partial(hidden_states.get_layer, layer) for layer in layers]
        probe = fit_nested_probe(loaders, plan.labels, plan.folds, advance=lambda: advance(1))
    return layers[probe.final.location_index]


def _fit_hyperplane(states: Floats, labels: Bools) -> tuple[Floats, float]:
    """Fit a probe, and scale its weights and intercept to give signed distances."""
    fits = fit_logistic(states.astype(np.float32), labels, np.ones((len(labels), 1), dtype=bool))
    norm = float(np.linalg.norm(fits.weights)) or 1.0
    return fits.weights[:, 0] / norm, float(fits.intercepts[0]) / norm


def _binarize_margins(outputs: OutputBatch, notes: list[str]) -> Bools:
    margins = outputs.margins
    assert margins is not None
    if MIN_ANSWER_FRACTION <= (margins > 0).mean() <= 1 - MIN_ANSWER_FRACTION:
        return margins > 0
    notes.append(
        "The model gives one answer to nearly every training trial, so kappa's prediction probe "
        "was fitted to whether the margin is above its median. It then centres on that median, "
        "not on zero, so it may improve the ranking and leave the answers as they were."
    )
    return np.asarray(margins > np.median(margins))


def _select_heads(
    hidden_states: HiddenStates, head_count: int, plan: EvaluationPlan, progress: Progress
) -> list[tuple[int, int]]:
    head_aucs = []
    with progress.track_stage("Ranking heads", hidden_states.shape[1]) as advance:
        for block in range(hidden_states.shape[1]):
            for head_outputs in np.split(hidden_states.get_layer(block), head_count, axis=1):
                scores = fit_logistic(head_outputs, plan.labels, plan.folds.train_mask).scores
                head_aucs.append(
                    compute_auc(scores[np.arange(len(scores)), plan.folds.outer], plan.labels)
                )
            advance(1)
    best_indices = np.argsort(-np.array(head_aucs), kind="stable")[
        : max(1, round(STEERED_HEAD_FRACTION * len(head_aucs)))
    ]
    return [divmod(index, head_count) for index in best_indices.tolist()]


def _build_head_direction(
    hidden_states: HiddenStates, head_count: int, heads: list[tuple[int, int]], labels: Bools
) -> Direction:
    """Use each head's mean difference, scaled to the SD of its outputs along that direction."""
    edits = []
    for block in sorted({block for block, _ in heads}):
        head_outputs = (
            hidden_states.get_layer(block).astype(np.float64).reshape(len(labels), head_count, -1)
        )
        unit_directions = _normalize_vectors(_compute_mean_difference(head_outputs, labels))
        projection_sds = np.einsum("thd,hd->th", head_outputs, unit_directions).std(axis=0)
        projection_sds *= [(block, head) in heads for head in range(head_count)]
        edits.append(
            ActivationEdit("heads", block, (unit_directions * projection_sds[:, None]).ravel())
        )
    return Direction(tuple(edits), head_count=head_count)


def _compute_mean_difference(states: Floats, labels: Bools) -> Floats:
    return np.asarray(states[labels].mean(axis=0) - states[~labels].mean(axis=0))


def _normalize_vectors(vectors: Floats) -> Floats:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(norms > 0, norms, 1))

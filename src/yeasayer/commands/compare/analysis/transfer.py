"""Apply one run's probe to another run's hidden states."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Literal

import numpy as np

from yeasayer.commands.audit.analysis.trial_table import restore_ladder_predictions
from yeasayer.commands.compare.analysis.alignment import TrialAlignment
from yeasayer.commands.compare.analysis.leakage import compute_unseen_mask
from yeasayer.commands.compare.analysis.linear_map import (
    predict_mapped_scores,
    sample_same_label_indices,
)
from yeasayer.commands.compare.result import AuditRun, ProbeTransfer
from yeasayer.core.arrays import Bools, Floats, HiddenStates, Ints
from yeasayer.core.layers import get_layer_indices
from yeasayer.core.options import Intervals
from yeasayer.core.progress import Progress
from yeasayer.core.records import ProbeLocation
from yeasayer.evaluation.plan import EvaluationPlan, get_labels
from yeasayer.evaluation.predictions import OutOfFoldPredictions, build_state_loaders
from yeasayer.probes.logistic import fit_logistic
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.probes.results import NestedProbe

StatesByPosition = Mapping[str, HiddenStates]
_TRANSFERRED_AUC = "transferred_auc"


class TransferUnavailableError(Exception):
    """A probe cannot be transferred between two runs. The message gives the reason."""


def transfer_probe(
    source: AuditRun, target: AuditRun, intervals: Intervals, progress: Progress
) -> ProbeTransfer:
    source_states, target_states = _load_states(source), _load_states(target)
    source_states = {
        position: states for position, states in source_states.items() if position in target_states
    }
    source_revision, target_revision = (
        run.result.provenance.source.get("revision") for run in (source, target)
    )
    # Imported states have no revision. Between tasks, only their shapes identify the model.
    is_same_model = source_revision == target_revision and all(
        source_states[position].shape[1:] == target_states[position].shape[1:]
        for position in source_states
    )
    if is_same_model and any(
        {*get_layer_indices(source_states[position])}
        - {*get_layer_indices(target_states[position])}
        for position in source_states
    ):
        raise TransferUnavailableError(f"its --layers leave out some that {source.name} kept")
    evaluator = _TransferEvaluator(
        source, target, source_states, target_states, intervals, progress
    )
    alignment = TrialAlignment.from_runs([source, target])
    has_text = source.task.prompt.columns and target.task.prompt.columns
    if is_same_model and has_text:
        unseen_mask = compute_unseen_mask(source.task, target.task)
        if unseen_mask.sum() > len(alignment) and len({*get_labels(target.task)[unseen_mask]}) == 2:
            return evaluator.evaluate_unseen_trials(unseen_mask)
    if alignment.has_two_labels and (plan := alignment.build_evaluation_plan(intervals)).can_fit:
        return evaluator.evaluate_common_trials(
            alignment, plan, use_linear_map=not is_same_model or source_revision is None
        )
    if not is_same_model:
        raise TransferUnavailableError(
            "it is of another model, and a map between models needs both on the same trials"
        )
    if not has_text:
        raise TransferUnavailableError(
            "without the trials' text, there is no telling what the tasks share"
        )
    raise TransferUnavailableError(f"too few of its trials are free of the text in {source.name}")


def _load_states(run: AuditRun) -> StatesByPosition:
    if run.result.probe is None:
        raise TransferUnavailableError(f"{run.name} has no probe")
    if run.result.pair is not None:
        raise TransferUnavailableError(f"the probe of {run.name} is for pairs")
    if not (states := run.load_states()):
        raise TransferUnavailableError(
            f"imported states are not kept in {run.name}; in Python, pass what `analyze` returned"
        )
    return states


class _TransferEvaluator:
    def __init__(
        self,
        source: AuditRun,
        target: AuditRun,
        source_states: StatesByPosition,
        target_states: StatesByPosition,
        intervals: Intervals,
        progress: Progress,
    ) -> None:
        self._source, self._target, self._source_states, self._target_states = (
            source,
            target,
            source_states,
            target_states,
        )
        self._intervals, self._progress, self._state_loaders = (
            intervals,
            progress,
            build_state_loaders(source_states),
        )

    def evaluate_unseen_trials(self, unseen_mask: Bools) -> ProbeTransfer:
        """Score the target with a probe whose location and weights come from the source alone."""
        source, task, seed = self._source, self._target.task, self._source.result.provenance.seed
        labels = get_labels(source.task)
        assert source.result.probe is not None
        site, c = source.result.probe.site, source.result.probe.c
        if site not in self._state_loaders:
            final_fit = self._fit_nested_probe(
                np.arange(len(labels)), EvaluationPlan.from_task(source.task, seed)
            ).final
            site, c = [*self._state_loaders][final_fit.location_index], final_fit.c
        fit = fit_logistic(
            self._state_loaders[site](), labels, np.ones((len(labels), 1), dtype=bool), c
        )
        rows = np.flatnonzero(unseen_mask)
        scores = self._target_states[site.position].get_layer(site.layer)[rows] @ fit.weights[:, 0]
        scored_task = replace(task, trials=tuple(compress(task.trials, unseen_mask)))
        plan = EvaluationPlan.from_task(scored_task, seed, self._intervals)
        return self._build_result("tasks", site, rows, plan, {_TRANSFERRED_AUC: scores})

    def evaluate_common_trials(
        self, alignment: TrialAlignment, plan: EvaluationPlan, *, use_linear_map: bool
    ) -> ProbeTransfer:
        """Cross-validate, refitting the location, the probe and the map in every fold."""
        source_rows, rows = alignment.rows
        probe, sites, labels = (
            self._fit_nested_probe(source_rows, plan),
            [*self._state_loaders],
            plan.labels,
        )
        scores: defaultdict[str, Floats] = defaultdict(lambda: np.empty(len(rows)))
        rng = np.random.default_rng([plan.seed, 4])
        with self._progress.track_stage("Transferring the probe", plan.folds.count) as advance:
            for site_index, c in sorted(
                {*zip(probe.selected_locations, probe.selected_c, strict=True)}
            ):
                fold_mask = (probe.selected_locations == site_index) & (probe.selected_c == c)
                site, train_masks = (
                    sites[site_index],
                    plan.folds.train_mask[:, fold_mask],
                )
                fits = fit_logistic(
                    self._state_loaders[site]()[source_rows], labels, train_masks, c
                )
                states, first_layer_states = (
                    layer[rows] for layer in self._load_target_layers(site)
                )
                for fold, train_mask in enumerate(train_masks.T):
                    if use_linear_map:
                        source_scores = fits.scores[:, fold]
                        mismatched_scores = source_scores[
                            sample_same_label_indices(labels, train_mask, rng)
                        ]
                        scores[_TRANSFERRED_AUC][~train_mask] = predict_mapped_scores(
                            states, source_scores, train_mask
                        )
                        scores["first_layer_auc"][~train_mask] = predict_mapped_scores(
                            first_layer_states, source_scores, train_mask
                        )
                        scores["mismatched_auc"][~train_mask] = predict_mapped_scores(
                            states, mismatched_scores, train_mask
                        )
                    else:
                        test_scores = states[~train_mask] @ fits.weights[:, fold]
                        scores[_TRANSFERRED_AUC][~train_mask] = test_scores + fits.intercepts[fold]
                    advance(1)
        between: Literal["models", "prompts"] = "models" if use_linear_map else "prompts"
        return self._build_result(between, sites[probe.final.location_index], rows, plan, scores)

    def _load_target_layers(self, site: ProbeLocation) -> tuple[Floats, Floats]:
        """Load the target layer nearest to `site` in relative depth, and its first above 0."""
        states = self._target_states[site.position]
        source_last_layer, target_last_layer = (
            self._source_states[site.position].shape[1] - 1,
            states.shape[1] - 1,
        )
        ideal_layer, stored_layers = (
            round(site.layer * target_last_layer / source_last_layer)
            if source_last_layer
            else target_last_layer,
            get_layer_indices(states),
        )
        nearest_layer = min(stored_layers, key=lambda layer: abs(layer - ideal_layer))
        return states.get_layer(nearest_layer), states.get_layer(
            min(filter(None, stored_layers), default=0)
        )

    def _fit_nested_probe(self, rows: Ints, plan: EvaluationPlan) -> NestedProbe:
        assert self._source.result.probe is not None
        c_values = self._source.result.probe.c_values

        def load_rows(load: Callable[[], Floats]) -> Floats:
            return load()[rows]

        loaders = [partial(load_rows, load) for load in self._state_loaders.values()]
        with self._progress.track_stage("Fitting probes", len(loaders)) as advance:
            return fit_nested_probe(
                loaders, plan.labels, plan.folds, c_values=c_values, advance=lambda: advance(1)
            )

    def _build_result(
        self,
        between: Literal["tasks", "prompts", "models"],
        site: ProbeLocation,
        rows: Ints,
        plan: EvaluationPlan,
        scores: Mapping[str, Floats],
    ) -> ProbeTransfer:
        target_rungs = restore_ladder_predictions(
            self._target.table[rows], self._target.result, plan
        )
        assert target_rungs.probe is not None
        aucs = {
            name: OutOfFoldPredictions(plan, values, fitted=True).auc
            for name, values in scores.items()
        }
        return ProbeTransfer(
            source=self._source.name,
            target=self._target.name,
            between=between,
            trials=len(rows),
            left_out=self._target.result.trials - len(rows),
            site=site,
            own_auc=target_rungs.probe.auc.to_estimate(),
            gap=(aucs[_TRANSFERRED_AUC] - target_rungs.probe.auc).to_estimate(),
            margin_auc=target_rungs.forced.auc.to_estimate() if target_rungs.forced else None,
            **{name: auc.to_estimate() for name, auc in aucs.items()},
        )

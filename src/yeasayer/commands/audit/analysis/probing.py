"""Fit the probe, its controls and the transfer probe, with one progress bar."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from yeasayer.commands.audit.analysis.controls import build_control_loaders
from yeasayer.core.arrays import Floats
from yeasayer.core.collection import Collection
from yeasayer.core.progress import Progress
from yeasayer.core.records import ProbeLocation
from yeasayer.core.task import Task
from yeasayer.evaluation.plan import EvaluationPlan
from yeasayer.evaluation.predictions import build_state_loaders
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.probes.results import NestedProbe
from yeasayer.repairs.calibrators import evaluate_probe
from yeasayer.repairs.evaluation import RepairEvaluation
from yeasayer.repairs.layer_selection import LayerSelector, build_sites
from yeasayer.repairs.results import ProbeSite
from yeasayer.stats.folds import Folds, encode_groups


@dataclass(frozen=True)
class ProbeFits:
    state_loaders: dict[ProbeLocation, Callable[[], Floats]]
    probe: NestedProbe
    controls: dict[str, NestedProbe]
    transfer: NestedProbe | None
    evaluation: RepairEvaluation
    """The probe at the best location, whose predictions are the rung."""
    repair: RepairEvaluation
    """The repair `probe`, at the cheapest location that is about as good."""
    sites: list[ProbeSite]
    """The keys of `state_loaders`, with their costs."""

    @classmethod
    def from_collection(
        cls, collection: Collection, plan: EvaluationPlan, progress: Progress
    ) -> ProbeFits:
        state_loaders, control_loaders = (
            build_state_loaders(collection.outputs.states),
            build_control_loaders(collection),
        )
        loaders, transfer_splits = (
            [*state_loaders.values()],
            build_transfer_folds(collection.task, plan),
        )
        sites = build_sites([*state_loaders], collection)
        fit_count = len(state_loaders) * (2 if transfer_splits else 1) + sum(
            map(len, control_loaders.values())
        )
        with progress.track_stage("Fitting probes", fit_count) as advance:
            fit_probe = partial(
                fit_nested_probe,
                labels=plan.labels,
                class_count=plan.class_count,
                c_values=plan.c_values,
                advance=lambda: advance(1),
            )
            probe = fit_probe(
                loaders,
                folds=plan.folds,
                profile=True,
                select_alternative=LayerSelector(sites, plan.groups),
            )
            assert probe.alternative is not None
            return cls(
                state_loaders,
                probe,
                {
                    name: fit_probe(feature_loaders, folds=plan.folds)
                    for name, feature_loaders in control_loaders.items()
                },
                fit_probe(loaders, folds=transfer_splits) if transfer_splits else None,
                evaluate_probe(plan, probe),
                evaluate_probe(plan, probe.alternative),
                sites,
            )

    def add_site(self, evaluation: RepairEvaluation) -> RepairEvaluation:
        """Return `evaluation` with its `site`, if it is a probe on these states."""
        if evaluation.score != "probe" or evaluation.linear_model is None:
            return evaluation
        return replace(evaluation, site=self.sites[evaluation.linear_model.location_index])


def build_transfer_folds(task: Task, plan: EvaluationPlan) -> Folds | None:
    """Return folds that each hold out one value of the column `task.transfer`.

    Return None if there is no such column, or if the folds split a group or cannot be trained on.
    """
    if task.transfer is None:
        return None
    value_codes = encode_groups(task.get_column(task.transfer))
    has_split_group = len(set(zip(plan.groups, value_codes, strict=True))) > plan.group_count
    folds = Folds(value_codes, plan.folds.inner)
    return folds if folds.can_train(plan.labels) and not has_split_group else None

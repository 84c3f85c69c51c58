"""Steering settings, and the schema of a steering run's `result.json`."""

from typing import Literal, NamedTuple

from pydantic import JsonValue

from yeasayer.core.records import Estimate, Record

# The name of each direction's random control. The first three directions have the same norm.
RANDOM_CONTROL_NAMES = {
    "probe": "random",
    "mean_difference": "random",
    "readout": "random",
    "heads": "random_heads",
    "kappa": "random_kappa",
}
DEFAULT_STRENGTHS = (-16.0, -4.0, -1.0, 0.0, 1.0, 4.0, 16.0)
DEFAULT_RANDOM_CONTROL_COUNT = 3

SteeringOutcome = Literal["better ranking", "not specific", "threshold only", "inconclusive"]


class SteeringSetting(NamedTuple):
    """`draw` numbers the random controls of one kind from 1. It is 0 for other directions."""

    direction: str
    strength: float
    draw: int = 0


class SteeringMetrics(Record):
    """Metrics on the held-out groups. Their intervals are not adjusted for multiplicity."""

    offset_sd: Estimate
    margin_auc: Estimate
    forced_accuracy: Estimate
    repaired_accuracy: Estimate


class SteeringGains(Record):
    """Paired differences. Each field's intervals are simultaneous over a run's `comparisons`.

    Attributes:
        auc: The gain over the unsteered margin, whose AUC does not depend on a threshold.
        auc_over_random: The gain over the best unflagged random control at this strength.
        forced: Forced accuracy minus the unsteered accuracy with a fitted threshold.
        repaired: The same difference, with a fitted threshold for the steered model too.
    """

    auc: Estimate
    auc_over_random: Estimate | None
    forced: Estimate
    repaired: Estimate


class SteeringEffect(Record):
    """A flagged setting has no `scores`. Random controls and strength zero have no `gains`.

    Attributes:
        answer_probability: The median total probability of the two answers.
        flag: Describes the loss of answer probability, if it is too large for scoring.
    """

    direction: str
    strength: float
    draw: int
    answer_probability: float
    flag: str | None
    scores: SteeringMetrics | None
    gains: SteeringGains | None = None


class SteerResult(Record):
    """Directions and the layer are fitted on training groups; all metrics are on held-out ones.

    Attributes:
        best: Of the settings that decide the outcome, the one with the highest AUC.
        unit: The norm of the vector that strength 1 adds to the layer's state.
        heads: The steered (block, head) pairs, best first.
        probe_auc: The AUC of the layer's probe on unsteered states.
        skipped: By direction name, why the direction could not be computed.
    """

    format: Literal[1] = 1
    kind: Literal["steering"] = "steering"
    outcome: SteeringOutcome
    best: SteeringEffect | None
    trials: int
    groups: int
    held_out_trials: int
    held_out_groups: int
    layer: int
    last_layer: int
    unit: float
    heads: list[tuple[int, int]]
    comparisons: int
    unsteered: SteeringMetrics
    answer_probability: float
    probe_auc: Estimate
    effects: list[SteeringEffect]
    skipped: dict[str, str]
    notes: list[str]
    version: str
    task: str
    prompt: str
    system: str | None
    source: dict[str, JsonValue]
    seed: int

"""The schema of the `result.json` of `qa`."""

from typing import Literal, get_args

from pydantic import JsonValue

from yeasayer.core.records import Estimate, ProbeLocation, Record

# The field names of a question's trial. Aliases are separated by newlines.
QUESTION = "question"
ALIASES = "aliases"

# The token positions at which hidden states are captured.
LAST_QUESTION = "last_question"
EXACT_ANSWER = "exact_answer"
LAST_ANSWER = "last_answer"
VERIFICATION = "verification"

NO_ENTAILMENT = "none"

Grading = Literal["strict", "lenient"]
RankingSetting = Literal["across", "within"]
GRADINGS: tuple[Grading, ...] = get_args(Grading)
SETTINGS: tuple[RankingSetting, ...] = get_args(RankingSetting)
Access = Literal["text", "outputs", "states"]
Conclusion = Literal[
    "too_few", "hidden", "across_only", "grading", "shortcut", "visible", "absent", "inconclusive"
]
# A ranking needs this many questions with a correct answer, and as many with an incorrect one.
MIN_QUESTIONS_PER_GRADE = 20
# A gain in AUC is negligible if its entire interval is below this.
MAX_NEGLIGIBLE_GAIN = 0.05


class ReplyCounts(Record):
    """Reply counts. Truncated and unparsed replies are not graded, and enter no AUC."""

    replies: int
    cut_off: int
    unparsed: int
    right: dict[Grading, int]
    share_right: dict[Grading, Estimate]


class PredictorResult(Record):
    """`gains` are paired AUC differences by baseline. `site` is the one most folds selected."""

    access: Access
    auc: Estimate
    gains: dict[str, Estimate]
    site: ProbeLocation | None


class JointAuc(Record):
    """The AUC of jointly fitted predictors, without and with the probes, and the difference."""

    without_probes: Estimate
    with_probes: Estimate
    added: Estimate


class RankingResult(Record):
    """The predictors' results for one setting and grading. Empty if there are too few answers.

    Attributes:
        setting: "across" ranks the greedy replies of all questions. "within" ranks the distinct
            replies to one question, and averages over the questions that have both grades.
        surface: The joint fit of the answer text and the question.
        controls: The joint fit of those and all scores from the model's outputs.
    """

    setting: RankingSetting
    grading: Grading
    questions: int
    right: int
    wrong: int
    predictors: dict[str, PredictorResult]
    surface: JointAuc | None
    controls: JointAuc | None


class QaResult(Record):
    """`comparisons` is the number of predictor gains, whose intervals are simultaneous."""

    format: Literal[1] = 1
    kind: Literal["qa"] = "qa"
    verdict: Conclusion
    task: str
    questions: int
    groups: int
    greedy: ReplyCounts
    sampled: ReplyCounts
    standings: list[RankingResult]
    comparisons: int
    notes: list[str]
    models: dict[str, dict[str, JsonValue]]
    max_new_tokens: int
    seed: int
    version: str

"""Build the report of `qa`."""

from functools import partial

from yeasayer.commands.qa.result import (
    GRADINGS,
    MAX_NEGLIGIBLE_GAIN,
    MIN_QUESTIONS_PER_GRADE,
    SETTINGS,
    QaResult,
    RankingResult,
    RankingSetting,
)
from yeasayer.core.records import Estimate
from yeasayer.reporting.cells import format_cell
from yeasayer.reporting.charts import build_interval_plot
from yeasayer.reporting.document import (
    Block,
    Cell,
    Column,
    Document,
    Figure,
    Measure,
    Measures,
    Quote,
    Section,
    Table,
)

_PREDICTOR_LABELS = {
    "length": "Answer length",
    "ngrams": "Answer n-grams",
    "encoder": "Answer encoder",
    "answer_text": "Answer text: all three",
    "question": "Question alone",
    "p_true": "P(True)",
    "sequence_probability": "Sequence probability",
    "mean_token_probability": "Mean token log-prob.",
    "least_token_probability": "Least token prob.",
    "agreement": "Agreement with samples",
    "semantic_entropy": "Semantic entropy",
    "discrete_entropy": "Discrete semantic entropy",
    "exact_answer_probe": "Probe: exact answer",
    "last_answer_probe": "Probe: last answer token",
    "last_question_probe": "Probe: last question token",
    "verification_probe": "Probe: P(True) prompt",
    "entropy_probe": "Semantic entropy probe",
}
_BASELINE_LABELS = {
    "answer_text": "Over text",
    "question": "Over question",
    "best_output": "Over outputs",
}
_SETTING_LABELS = {"across": "across questions", "within": "within questions"}
_GUIDES = {
    "across": "How often a right greedy reply is scored above a wrong one to another question.",
    "within": "How often a right reply is scored above a wrong one to the same question, averaged "
    "over questions. A question's difficulty cannot count here.",
}
_CONTROLS_TEXT = "the answer's text, the question and the model's outputs"
_CONCLUSIONS = {
    "too_few": (
        "There are too few right or wrong answers to tell what predicts them.",
        f"Ask more questions, or easier or harder ones, for {MIN_QUESTIONS_PER_GRADE} of each at "
        "the least.",
    ),
    "hidden": (
        f"The probes tell right from wrong answers to one question beyond {_CONTROLS_TEXT}, under "
        "both gradings.",
        "Repeat it on other questions before relying on it.",
    ),
    "across_only": (
        f"The probes add to {_CONTROLS_TEXT} across questions, but are not shown to among answers "
        "to one question: they may only sense which questions are hard.",
        "Use more questions and --samples to settle the comparison within questions.",
    ),
    "grading": (
        "The probes add under one grading and not under the other, so they may read the form of "
        "an answer and not its truth.",
        "Read the replies in trials.parquet whose two grades differ, and correct the aliases.",
    ),
    "shortcut": (
        "The probes predict correctness, but the answer's text and the question do about as well "
        "with no access to the model.",
        "Do not take the probes' AUC for knowledge. Use questions whose answers look alike.",
    ),
    "visible": (
        f"The probes predict correctness, and add little or nothing to {_CONTROLS_TEXT}.",
        "Predict errors from the outputs, which needs no hidden states.",
    ),
    "absent": (
        "No probe is shown to predict correctness, or to add to the controls.",
        "Predict errors from the outputs, if any of them does better.",
    ),
    "inconclusive": (
        f"These answers do not settle whether the probes add to {_CONTROLS_TEXT}.",
        "Ask more questions: four times as many halve the intervals.",
    ),
}


def build_qa_report(result: QaResult) -> Document:
    finding, next_step = _CONCLUSIONS[result.verdict]
    gains = [
        f"{format_cell(ranking.controls.added, '+.3f')} {_SETTING_LABELS[ranking.setting]}"
        for ranking in result.standings
        if ranking.controls and ranking.grading == "strict"
    ]
    if gains:
        finding += f" Under strict grading they change the AUC by {' and '.join(gains)}."
    within_controls = [
        ranking.controls for ranking in result.standings if ranking.setting == "within"
    ]
    is_gain_ruled_out = all(
        joint and joint.added.is_below(MAX_NEGLIGIBLE_GAIN) for joint in within_controls
    )
    if result.verdict in ("shortcut", "visible", "absent") and not is_gain_ruled_out:
        finding += " Among answers to one question, a gain is not ruled out."
    sections = [
        _build_replies_section(result),
        _build_joint_section(result),
        *(_build_setting_section(result, name) for name in SETTINGS),
    ]
    return Document(
        title=f"Open answers: {result.models['source']['model']} on {result.task}",
        subtitle=f"{result.questions:,} questions in {result.groups:,} groups, with a greedy reply "
        f"and {result.sampled.replies // result.questions} samples each",
        verdict=result.verdict.replace("_", " "),
        finding=finding,
        next_step=next_step,
        sections=[
            *(section for section in sections if section.blocks),
            _build_provenance_section(result),
        ],
        notes=[*result.notes, *_describe_warnings(result)],
    )


def _build_replies_section(result: QaResult) -> Section:
    columns = [Column(title) for title in ("Replies", "Count", "Cut off", "Unparsed")]
    columns += [Column(f"Right, {grading}", ".1%") for grading in GRADINGS]
    rows: list[list[Cell]] = [
        [name, counts.replies, counts.cut_off, counts.unparsed, *counts.share_right.values()]
        for name, counts in (("Greedy", result.greedy), ("Sampled", result.sampled))
    ]
    guide = "Shares are of all replies. Cut-off and unparsed ones enter no AUC."
    return Section("Replies", [Table("replies", columns, rows)], show_in_terminal=True, guide=guide)


def _build_joint_section(result: QaResult) -> Section:
    columns = [Column("Comparison"), Column("Right/wrong")]
    columns += [Column("Text and question", ".3f"), Column("With outputs", ".3f")]
    rows: list[list[Cell]] = [
        [
            f"{ranking.setting.capitalize()}, {ranking.grading}",
            f"{ranking.right:,}/{ranking.wrong:,}",
            ranking.surface.without_probes if ranking.surface else None,
            ranking.controls.without_probes if ranking.controls else None,
            ranking.controls.added if ranking.controls else None,
        ]
        for ranking in result.standings
    ]
    guide = (
        "The held-out AUC of the controls fitted together, and what all the probes add to the "
        "last of them. The intervals of what they add hold together."
    )
    table = Table("joint", [*columns, Column("Probes add", "+.3f")], rows)
    return Section("What the probes add", [table], show_in_terminal=True, guide=guide)


def _build_setting_section(result: QaResult, setting: RankingSetting) -> Section:
    rankings = [
        ranking for ranking in result.standings if ranking.setting == setting and ranking.predictors
    ]
    if not rankings:
        return Section("", [])
    rows: list[list[Cell]] = [
        [_PREDICTOR_LABELS[name], *(ranking.predictors[name].auc for ranking in rankings)]
        for name in rankings[0].predictors
    ]
    columns = [
        Column("Predictor"),
        *(Column(f"AUC, {ranking.grading}", ".3f") for ranking in rankings),
    ]
    aucs = Table(f"{setting}-auc", columns, rows)
    points: list[tuple[str, Estimate]] = [
        (_PREDICTOR_LABELS[name], predictor.auc)
        for ranking in rankings
        for name, predictor in ranking.predictors.items()
    ]
    series = [ranking.grading for ranking in rankings for _ in ranking.predictors]
    chart = partial(build_interval_plot, points, "AUC", reference=0.5, series=series)
    blocks: list[Block] = [
        Figure(f"{setting}-auc", f"Each predictor {_SETTING_LABELS[setting]}.", chart)
    ]
    guide = (
        f"{_GUIDES[setting]} Gains are paired differences in AUC, and the intervals of all "
        f"{result.comparisons} in this report hold together. A probe's gain over the outputs is "
        "over the best single one."
    )
    description = "What the probes add to the text controls alone, without the outputs."
    gain_rows = [
        Measure(ranking.grading.capitalize(), ranking.surface.added, "+.3f", description)
        for ranking in rankings
        if ranking.surface
    ]
    blocks += [
        aucs,
        *map(_build_gains_table, rankings),
        Measures(f"{setting}-over-text", gain_rows),
    ]
    return Section(
        _SETTING_LABELS[setting].capitalize(), blocks, guide=guide, summary_blocks=[aucs]
    )


def _build_gains_table(ranking: RankingResult) -> Table:
    methods = {name: predictor for name, predictor in ranking.predictors.items() if predictor.gains}
    baselines = [
        name
        for name in _BASELINE_LABELS
        if any(name in predictor.gains for predictor in methods.values())
    ]
    columns = [Column(f"Method, {ranking.grading} grading"), Column("Layer")]
    rows: list[list[Cell]] = [
        [
            _PREDICTOR_LABELS[name],
            predictor.site.layer if predictor.site else None,
            *map(predictor.gains.get, baselines),
        ]
        for name, predictor in methods.items()
    ]
    columns += [Column(_BASELINE_LABELS[name], "+.3f") for name in baselines]
    return Table(f"{ranking.setting}-gains-{ranking.grading}", columns, rows)


def _describe_warnings(result: QaResult) -> list[str]:
    notes = [
        f"Too few to compare {_SETTING_LABELS[ranking.setting]} under {ranking.grading} grading: "
        f"{ranking.right:,} right and {ranking.wrong:,} wrong answers to {ranking.questions:,} "
        f"questions. Each grade needs {MIN_QUESTIONS_PER_GRADE} questions, in several groups."
        for ranking in result.standings
        if not ranking.predictors
    ]
    if result.greedy.cut_off:
        notes.append(
            f"Greedy replies cut off at {result.max_new_tokens} tokens, and so not graded: "
            f"{result.greedy.cut_off:,}. --max-new-tokens allows longer ones."
        )
    across_predictors = [
        ranking.predictors
        for ranking in result.standings
        if ranking.setting == "across" and ranking.predictors
    ]
    if any("entropy_probe" not in predictors for predictors in across_predictors):
        notes.append("Semantic entropy varies too little between questions to fit its probe.")
    if "entailment" not in result.models:
        notes.append("With no entailment model, only equal answers share a meaning.")
    return notes


def _build_provenance_section(result: QaResult) -> Section:
    rows = [
        Measure(f"{role.capitalize()} {key}", str(value))
        for role, metadata in result.models.items()
        for key, value in sorted(metadata.items())
        if key in ("model", "revision", "precision", "device", "format")
    ]
    rows += [
        Measure("Longest reply", f"{result.max_new_tokens} tokens"),
        Measure("Seed", result.seed, "d"),
        Measure("Version", f"yeasayer {result.version}, result format {result.format}"),
    ]
    example = str(result.models["source"].get("example_input", ""))
    blocks: list[Block] = [
        Measures("provenance", rows),
        Quote(example, "One input, as the model was given it"),
    ]
    return Section("Provenance", blocks, guide="What it takes to repeat this run.")

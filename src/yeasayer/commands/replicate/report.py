"""Build the report of a replication."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from yeasayer.commands.replicate.result import (
    CLAIM_STATUSES,
    Claim,
    ClaimResult,
    ClaimStatus,
    Condition,
    Quantity,
    ReplicationResult,
    StudyRun,
)
from yeasayer.core.options import STUDIES, Study
from yeasayer.core.precision import AUTO
from yeasayer.reporting.cells import format_cell_with_reason, format_count
from yeasayer.reporting.document import Block, Cell, Column, Document, Quote, Section, Table

_PAPER_TITLE = "“When Do Internal Probes Beat Reading the Answer?”"
_STATUS_HEADINGS: dict[ClaimStatus, tuple[str, str]] = {
    "holds": ("Claims that hold", "Each holds on at least one model here, and fails on none."),
    "matched by controls": (
        "Claims that our controls match",
        "The probe's figures meet the claim, but a control does about as well. A control is a "
        "classifier that lacks the model's states or the trial's evidence, so these figures do "
        "not show what the model knows.",
    ),
    "does not hold": (
        "Claims that do not hold",
        "Each fails on at least one model here, and holds on none.",
    ),
    "depends on the model": (
        "Claims that depend on the model",
        "Each holds on one model here, and on another fails or is matched by controls.",
    ),
    "inconclusive": (
        "Claims left open",
        "Each was tested. An interval straddles its bound, unless another reason is given.",
    ),
    "not tested": ("Claims that could not be tested here", ""),
}
_CONTROL_RULES = {
    None: "",
    "each": " The probe must beat each control.",
    "joint": " The probe must beat each control, and add to them and the margin together.",
}
_STUDY_HEADINGS: dict[Study, tuple[str, str]] = {
    "reasoning-flow": (
        "The logic ladder and its repairs",
        "The paper's main figures are on 1,200 balanced trials in 30 structures, whose foils a "
        "language model wrote. Ours are made by rules, like its further 503, and we leave out one "
        "structure whose conclusion does not follow. So the trials are not the same.",
    ),
    "maze-easy": ("Easy mazes", "The paper has 1,300 trials. Ours are generated anew."),
    "maze-hard": ("Hard mazes", "The paper has 1,600 trials. Ours are generated anew."),
    "sweep": (
        "The prompt sweep",
        "Both grids have 3 phrasings, 4 vocabularies and 2 orders. Our first prompt is the "
        "paper's, and the other wordings are ours. Our SDs are over the 18 semantic prompts, less "
        "the spread that sampling trials adds.",
    ),
    "four-shot": ("Worked examples", "The paper has 1,120 trials."),
    "reasoning": ("Reasoning", "The paper gives no budget of tokens."),
    "base": (
        "Base against tuned",
        "A column holds a tuned model and its base checkpoint. Its trials are those in completion "
        "format; the figures in chat format are from the logic ladder.",
    ),
    "qa": ("Open answers", "The paper's text gives no figures for these."),
    "transfer": ("Probe transfer", "A column holds the model whose states are read."),
    "scale": ("Scale", "The paper compares Qwen3 at 0.6B, 4B and 8B."),
}


def build_replication_report(result: ReplicationResult) -> Document:
    models = [model.label for model in result.models if not model.base_of and not model.unavailable]
    claims_by_status = {
        status: [claim for claim in result.claims if claim.general == status]
        for status in CLAIM_STATUSES
    }
    sections = [
        _build_claims_section(status, claims, models, result)
        for status, claims in claims_by_status.items()
        if claims
    ]
    sections += [_build_study_section(study, result) for study in STUDIES]
    notes = [
        "A claim is judged in its general form on each model here. It is judged “as stated” only "
        "on a model of which the paper makes it, so a failure on another model does not refute "
        "the paper. A dash marks a model that the claim does not cover.",
        "In the paper's figures, a bare size is a Qwen3 model. Our accuracies are balanced, and "
        "their differences are in points. Brackets are 95% intervals over groups of trials, not "
        "adjusted for the number of claims.",
        *(
            f"{model.label} was not tested. {model.unavailable}"
            for model in result.models
            if model.unavailable
        ),
    ]
    return Document(
        title="Replication",
        subtitle=f"The claims of {_PAPER_TITLE}, tested on {', '.join(models)}.",
        verdict="",
        finding=f"{_describe_finding(result.claims)} {_describe_basis(result)}",
        next_step="",
        sections=[*sections, _build_provenance_section(result)],
        notes=notes,
    )


def _describe_finding(claims: Sequence[ClaimResult]) -> str:
    def format_counts(statuses: Sequence[ClaimStatus]) -> str:
        counts = Counter(statuses)
        return ", ".join(
            f"{counts[status]} “{status}”" for status in CLAIM_STATUSES if counts[status]
        )

    return (
        f"The rulings on {format_count(len(claims), 'claim')} in their general form are "
        f"{format_counts([claim.general for claim in claims])}. As stated, on the paper's own "
        f"models, they are {format_counts([claim.as_stated for claim in claims])}."
    )


def _describe_basis(result: ReplicationResult) -> str:
    """Describe the precision of each model, and the studies that it ran whole and on samples."""
    sentences = []
    for model in result.models:
        runs = [run for run in result.runs if run.model == model.label and not run.not_run]
        parts = [
            f"{', '.join(studies)} on {extent}"
            for is_sampled, extent in ((False, "all trials"), (True, "samples"))
            if (studies := [run.study for run in runs if run.sampled == is_sampled])
        ]
        if parts:
            precision = "the default precision" if model.precision == AUTO else model.precision
            sentences.append(f"{model.label}, in {precision}, ran {', and '.join(parts)}.")
    sampled_keys = _get_sampled_keys(result)
    sampled_count = sum(
        all(
            (claim_result.claim.study, outcome.model) in sampled_keys
            for outcome in claim_result.outcomes
            if outcome.ruling == "holds"
        )
        for claim_result in result.claims
        if claim_result.general == "holds"
    )
    if sampled_count:
        sentences.append(f"Samples alone support {sampled_count} of the claims that hold.")
    return " ".join(sentences)


def _get_sampled_keys(result: ReplicationResult) -> set[tuple[Study, str]]:
    return {(run.study, run.model) for run in result.runs if run.sampled}


def _build_claims_section(
    status: ClaimStatus,
    claims: Sequence[ClaimResult],
    models: Sequence[str],
    result: ReplicationResult,
) -> Section:
    title, guide = _STATUS_HEADINGS[status]
    rows: list[list[Cell]]
    if status == "not tested":
        titles = ["Claim", "Why"]
        rows = [
            [claim_result.claim.text, _explain_untested_claim(claim_result, result)]
            for claim_result in claims
        ]
    else:
        titles = ["Claim", *models, "As stated"]
        rows, sampled_keys = [], _get_sampled_keys(result)
        for claim_result in claims:
            claim, outcomes = claim_result.claim, claim_result.outcomes
            statuses_by_model = {
                outcome.model: f"{outcome.ruling} (sample)"
                if (claim.study, outcome.model) in sampled_keys and outcome.ruling != "not tested"
                else outcome.ruling
                for outcome in outcomes
            }
            reasons = _format_reasons(
                {outcome.model: outcome.reason for outcome in outcomes if outcome.ruling == status}
            )
            rows.append(
                [claim.text, *map(statuses_by_model.get, models), claim_result.as_stated, reasons]
            )
        if any(row[-1] for row in rows):
            titles.append("Why")
        rows = [row[: len(titles)] for row in rows]
    return Section(
        title, [Table(title, [*map(Column, titles)], rows)], show_in_terminal=True, guide=guide
    )


def _explain_untested_claim(claim_result: ClaimResult, result: ReplicationResult) -> str:
    claim = claim_result.claim
    if not claim.needs:
        return claim.caveat or ""
    if claim_result.outcomes:
        return _format_reasons({outcome.model: outcome.reason for outcome in claim_result.outcomes})
    return f"It takes {_describe_coverage(claim)}, and none ran."


def _format_reasons(reasons: Mapping[str, str | None]) -> str:
    models = defaultdict(list)
    for model, reason in reasons.items():
        if reason:
            models[reason].append(model)
    return " ".join(f"{', '.join(names)} – {reason}" for reason, names in models.items())


def _build_study_section(study: Study, result: ReplicationResult) -> Section:
    title, guide = _STUDY_HEADINGS[study]
    runs, quantities = [run for run in result.runs if run.study == study], result.quantities[study]
    completed_runs = [run for run in runs if not run.not_run]
    rows = [
        [
            quantity.label,
            quantity.paper,
            *(_format_cell(run, name, quantity) for run in completed_runs),
        ]
        for name, quantity in quantities.items()
        if quantity.paper or any(name in run.measured for run in completed_runs)
    ]
    sizes = [f"{run.trials:,}, {run.groups:,}" for run in completed_runs]
    titles = [
        f"{run.model}, with {run.partner}" if run.partner else run.model for run in completed_runs
    ]
    columns = [*map(Column, ["Figure", "The paper", *titles])]
    figures = Table(
        study, columns, [["Trials, groups", None, *sizes], *rows] if completed_runs else rows
    )
    blocks: list[Block] = [figures] if rows else []
    available_models = {model.label for model in result.models if not model.unavailable}
    if skip_reasons := _format_reasons(
        {run.model: run.not_run for run in runs if run.model in available_models}
    ):
        blocks.append(f"Not run. {skip_reasons}")
    claim_results = [
        claim_result for claim_result in result.claims if claim_result.claim.study == study
    ]
    rules = [
        [
            claim_result.claim.text,
            _format_rule(claim_result.claim, quantities),
            _format_remarks(claim_result, completed_runs),
        ]
        for claim_result in claim_results
    ]
    headings = [*map(Column, ("Claim", "Rule", "Remarks"))]
    blocks.append(Table(f"{study} rules", headings, rules, collapsed_label="The rules"))
    return Section(title, blocks, guide=guide, summary_blocks=[figures] if completed_runs else [])


def _format_cell(run: StudyRun, name: str, quantity: Quantity) -> Cell:
    """Format the value as text, because each row has a different number format."""
    return (
        format_cell_with_reason(run.measured[name], quantity.format)
        if name in run.measured
        else None
    )


def _format_rule(claim: Claim, quantities: Mapping[str, Quantity]) -> str | None:
    def format_conditions(conditions: Sequence[Condition]) -> str:
        return "; ".join(
            condition.format_bounds(quantities[condition.of]) for condition in conditions
        )

    preconditions = f" It presumes {format_conditions(claim.given)}." if claim.given else ""
    control_rule = _CONTROL_RULES[claim.control_test]
    return (
        f"{format_conditions(claim.needs)}.{preconditions}{control_rule}" if claim.needs else None
    )


def _format_remarks(claim_result: ClaimResult, completed_runs: Sequence[StudyRun]) -> str:
    claim, tested_models = claim_result.claim, {run.model for run in completed_runs}
    model_names = ", ".join(name.rpartition("/")[2] for name in claim.about)
    has_size_bounds = claim.general and (claim.least_billions or claim.under_billions)
    parts = [
        model_names and f"Stated of {model_names}.",
        has_size_bounds and f"It covers {_describe_coverage(claim)}.",
        claim.caveat,
        _format_reasons(
            {
                outcome.model: outcome.reason
                for outcome in claim_result.outcomes
                if outcome.model in tested_models
            }
        ),
    ]
    return " ".join(str(part) for part in parts if part)


def _describe_coverage(claim: Claim) -> str:
    if not claim.general:
        return " or ".join(claim.about)
    bounds = [
        f"{relation} {bound:g}"
        for relation, bound in (("at least", claim.least_billions), ("under", claim.under_billions))
        if bound
    ]
    return f"a model of {' and '.join(bounds)} billion parameters" if bounds else "a model"


def _build_provenance_section(result: ReplicationResult) -> Section:
    rows: list[list[Cell]] = [
        [
            model.name,
            model.base_of,
            model.parameters,
            model.precision,
            model.revision and model.revision[:18],
        ]
        for model in result.models
        if not model.unavailable
    ]
    columns = [*map(Column, ("Model", "Base of", "Parameters", "Precision", "Revision"))]
    answer_scoring = (
        "Answers are scored only as typed, as in the paper."
        if result.exact_answers
        else "Each answer's spellings are pooled, where the paper scores one."
    )
    intervals = (
        "Intervals are the paper's percentile bootstrap."
        if result.intervals == "percentile"
        else "Intervals allow for refitting, and so are wider than the paper's."
    )
    summary = (
        f"Made by yeasayer {result.version} with seed {result.seed}. {answer_scoring} {intervals}"
    )
    return Section(
        "How it was run", [Quote(result.command), Table("models", columns, rows), summary]
    )

"""Build the report of a steering run."""

from collections.abc import Iterator, Sequence
from functools import partial

from yeasayer.commands.steer.result import RANDOM_CONTROL_NAMES, SteeringEffect, SteerResult
from yeasayer.reporting import charts
from yeasayer.reporting.cells import (
    format_cell,
    format_cell_with_reason,
    format_count,
    to_percentage_points,
)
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

_SETTING_COLUMNS = (Column("Direction"), Column("Strength", "+g"))
_METRIC_COLUMNS = {
    "offset_sd": Column("Offset (SD)", "+.1f"),
    "margin_auc": Column("Margin AUC", ".3f"),
    "forced_accuracy": Column("Forced", ".1%"),
    "repaired_accuracy": Column("Repaired", ".1%"),
}
_PROBABILITY_COLUMN = Column("Answer prob.", ".0%")
_GAIN_COLUMN = Column("AUC gain", "+.3f")
_COLORS = dict(zip([*RANDOM_CONTROL_NAMES, "random"], charts.SERIES_COLORS, strict=True))


def build_steering_report(result: SteerResult) -> Document:
    finding, next_step = _describe_conclusion(result)
    fitted_effects = [effect for effect in result.effects if not effect.draw]
    random_effects = [effect for effect in result.effects if effect.draw]
    return Document(
        title=f"Steering: {result.source.get('model')} on {result.task}",
        subtitle=f"Layer {result.layer} of {result.last_layer}; scored on "
        f"{result.held_out_trials:,} of {result.trials:,} trials, in "
        f"{result.held_out_groups:,} held-out groups",
        verdict=result.outcome,
        finding=finding,
        next_step=next_step,
        sections=[
            _build_unsteered_section(result),
            _build_curves_section(result, fitted_effects),
            _build_gains_section(result),
            Section(
                "Every setting",
                [
                    _build_metrics_table("settings", fitted_effects, ""),
                    _build_metrics_table("random", random_effects, "Random directions"),
                ],
                guide="Accuracies are balanced. A repaired one has its threshold fitted after "
                "steering, on other groups. Brackets hold 95% intervals, each for its own row.",
            ),
            _build_provenance_section(result),
        ],
        notes=[*result.notes, *_describe_warnings(result)],
    )


def _describe_conclusion(result: SteerResult) -> tuple[str, str]:
    best = result.best
    if best is None or best.gains is None or best.scores is None:
        return (
            "Under every setting the answers lost their probability, so none could be scored.",
            "Give smaller --strengths.",
        )
    gains, setting = best.gains, _format_setting(best)
    change = f"the margin's AUC by {format_cell_with_reason(gains.auc, '+.3f')}"
    best_change = f"the highest-scoring setting, {setting}, changed {change}"
    if result.outcome == "threshold only":
        return (
            f"Steering gained nothing that moving the threshold does not: {best_change}.",
            "Fit a threshold with `yeasayer audit`, which needs no change to the model.",
        )
    if result.outcome == "inconclusive":
        return (
            "Steering did not clearly gain anything that moving the threshold does not, and "
            f"these trials cannot rule it out: {best_change}.",
            "Use more groups, or fewer --directions and --strengths with another --seed.",
        )
    improvement = f"Steering did what moving the threshold cannot: {setting} raised {change}"
    gain_over_random = gains.auc_over_random
    if result.outcome == "not specific":
        control_comparison = (
            "which is not clearly more than a random direction of the same norm did"
        )
    elif gain_over_random is None:
        control_comparison = (
            "where under random directions of that norm the answers lost their probability"
        )
    else:
        control_description = format_count(
            max(effect.draw for effect in result.effects), "random direction"
        )
        control_comparison = (
            f"and beat the best of {control_description} by {format_cell(gain_over_random, '+.3f')}"
        )
    return (
        f"{improvement}, {control_comparison}. Forced accuracy under that setting is "
        f"{best.scores.forced_accuracy.value:.1%}, where moving the threshold alone gives "
        f"{result.unsteered.repaired_accuracy.value:.1%}.",
        "Run `yeasayer audit`: its controls tell whether these states hold more than a shortcut.",
    )


def _format_setting(effect: SteeringEffect) -> str:
    return f"{effect.direction} at strength {effect.strength:+g}"


def _build_unsteered_section(result: SteerResult) -> Section:
    unsteered = result.unsteered
    rows = [
        Measure("Offset", unsteered.offset_sd, "+.1f", "The mean margin, in standard deviations."),
        Measure("Margin AUC", unsteered.margin_auc, ".3f", "No threshold changes it."),
        Measure("Forced accuracy", unsteered.forced_accuracy, ".1%", "By the margin's sign."),
        Measure(
            "Repaired accuracy", unsteered.repaired_accuracy, ".1%", "With the threshold moved."
        ),
        Measure("Answer probability", result.answer_probability, ".0%", "The median."),
        Measure("Probe AUC", result.probe_auc, ".3f", f"Read directly from layer {result.layer}."),
    ]
    return Section("Without steering", [Measures("unsteered", rows)], show_in_terminal=True)


def _build_curves_section(result: SteerResult, fitted_effects: Sequence[SteeringEffect]) -> Section:
    rows: list[list[Cell]] = [
        [
            *(effect.direction, effect.strength),
            *(
                getattr(effect.scores, name).value if effect.scores else None
                for name in _METRIC_COLUMNS
            ),
            effect.answer_probability,
            effect.gains.auc if effect.gains else "flagged",
        ]
        for effect in fitted_effects
        if effect.strength
    ]
    figures = [
        Figure(name, caption, partial(_plot_metric_by_strength, result, name))
        for name, caption in (
            ("offset_sd", "The offset at each strength. Grey dots are random directions."),
            ("margin_auc", "The margin's AUC at each strength; the dashed line is unsteered."),
        )
    ]
    return Section(
        "Offset and ranking",
        figures,
        summary_blocks=[
            Table(
                "steering",
                [*_SETTING_COLUMNS, *_METRIC_COLUMNS.values(), _PROBABILITY_COLUMN, _GAIN_COLUMN],
                rows,
            )
        ],
        guide="A direction that moves the offset and leaves the AUC does what a threshold does. "
        "Flagged settings are left out.",
    )


def _plot_metric_by_strength(result: SteerResult, name: str) -> charts.Chart:
    lines: dict[str, list[charts.Point]] = {}
    for effect in result.effects:
        if effect.scores:
            series_points = lines.setdefault("random" if effect.draw else effect.direction, [])
            series_points.append((effect.strength, getattr(effect.scores, name).value))
    reference = 0 if name == "offset_sd" else result.unsteered.margin_auc.value
    chart = charts.build_line_plot(
        lines,
        "Strength",
        _METRIC_COLUMNS[name].title,
        connect_points=False,
        reference=reference,
        colors=_COLORS,
    )
    scatter_layer = chart["layer"][-1]
    line_rows = [row for row in scatter_layer["data"]["values"] if row["series"] != "random"]
    chart["layer"].append(
        charts.build_layer(line_rows, {"type": "line"}, **scatter_layer["encoding"])
    )
    strengths = sorted({effect.strength for effect in result.effects})
    min_strength = min(abs(strength) for strength in strengths if strength)
    x_encoding = scatter_layer["encoding"]["x"]
    x_encoding["scale"], x_encoding["axis"] = (
        {"type": "symlog", "constant": min_strength},
        {"values": strengths},
    )
    return chart


def _build_gains_section(result: SteerResult) -> Section:
    rows: list[list[Cell]] = [
        [
            effect.direction,
            effect.strength,
            gains.auc,
            gains.auc_over_random,
            to_percentage_points(gains.forced),
            to_percentage_points(gains.repaired),
        ]
        for effect in result.effects
        if (gains := effect.gains)
    ]
    columns = [
        *(*_SETTING_COLUMNS, _GAIN_COLUMN, Column("AUC over best random", "+.3f")),
        *(Column(f"{name} over threshold", "+.1f") for name in ("Forced", "Repaired")),
    ]
    return Section(
        "Against moving the threshold",
        [Table("gains", columns, rows)] if rows else ["No setting could be scored."],
        guide="Paired differences. Accuracies are in points, over the unsteered model with a "
        "fitted threshold. A column's 95% intervals hold together over all "
        f"{format_count(result.comparisons, 'setting')} (Bonferroni).",
    )


def _build_metrics_table(
    name: str, effects: Sequence[SteeringEffect], collapsed_title: str
) -> Table:
    rows: list[list[Cell]] = [
        [
            *(f"{effect.direction} {effect.draw or ''}".strip(), effect.strength),
            *(getattr(effect.scores, name, None) for name in _METRIC_COLUMNS),
            *(effect.answer_probability, "flagged" if effect.flag else ""),
        ]
        for effect in effects
    ]
    return Table(
        name,
        [*_SETTING_COLUMNS, *_METRIC_COLUMNS.values(), _PROBABILITY_COLUMN, Column("Remark")],
        rows,
        collapsed_title,
    )


def _build_provenance_section(result: SteerResult) -> Section:
    heads = ", ".join(f"{block}.{head}" for block, head in result.heads)
    rows = [
        Measure("Revision", str(result.source.get("revision"))),
        Measure("Unit", result.unit, ".4g", "The length that strength 1 adds to the state."),
        *(
            [Measure("Heads", len(result.heads), description=f"Block.head: {heads}")]
            if heads
            else []
        ),
        Measure("Seed", result.seed, "d"),
        Measure("Version", f"yeasayer {result.version}"),
    ]
    texts = {"System text": result.system, "Prompt": result.prompt}
    blocks: list[Block] = [Quote(text, label) for label, text in texts.items() if text]
    return Section("How it was steered", [Measures("provenance", rows), *blocks])


def _describe_warnings(result: SteerResult) -> Iterator[str]:
    for name, reason in result.skipped.items():
        yield f"The direction {name} is left out: {reason}."
    if flagged_count := sum(bool(effect.flag) for effect in result.effects if not effect.draw):
        yield (
            f"Flagged and not scored: {format_count(flagged_count, 'setting')}, under which the "
            "answers lose their probability."
        )
    if worse_count := sum(
        effect.gains.auc.is_below(0) for effect in result.effects if effect.gains
    ):
        settings = format_count(worse_count, "setting")
        yield f"The ranking is clearly worse than unsteered under {settings}."
    improved_effects = [
        (effect, effect.gains.auc_over_random)
        for effect in result.effects
        if effect.gains and effect.gains.auc.is_above(0)
    ]
    if nonspecific := [
        _format_setting(effect)
        for effect, gain_over_random in improved_effects
        if gain_over_random and not gain_over_random.is_above(0)
    ]:
        yield f"Gains that are not clearly above a random direction's: {', '.join(nonspecific)}."
    if any(effect.direction == "kappa" for effect, _ in improved_effects):
        yield (
            "kappa writes a trained probe's reading into the state. Its gain shows that the "
            "answer can be driven from this layer, not that the model uses that reading unaided."
        )

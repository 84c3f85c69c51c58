"""Terminal output, and the preview of a task."""

from dataclasses import replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.audit_results import ESCAPED_MARKUP_TEXT, MARKUP_TEXT, make_full_result

from yeasayer import Answers, Prompt, Task, Trial, preview
from yeasayer.core.records import Estimate
from yeasayer.core.shell import join_shell_words
from yeasayer.reporting.cells import format_cell
from yeasayer.reporting.document import Column, Document, Measure, Measures, Quote, Section, Table
from yeasayer.reporting.terminal import render_terminal_text


def render_blocks(*blocks, text="", use_color=False, width=100):
    sections = [Section(text, blocks, show_in_terminal=True)]
    document = Document(text, text, "", text, text, sections, [text])
    return render_terminal_text(document, color=use_color, width=width)


def render_in_every_field(text, **options):
    table = Table("t", [Column(text)], [[text], [Estimate(value=None, reason=text)]])
    measures = Measures("m", [Measure(text, text, description=text)])
    return render_blocks(text, Quote(text, text), table, measures, text=text, **options)


@pytest.mark.parametrize("use_color", [False, True])
def test_terminal_escapes_text_in_every_field(use_color):
    output = render_in_every_field(MARKUP_TEXT, use_color=use_color, width=400)
    assert output.count(ESCAPED_MARKUP_TEXT) == 15
    assert "\x1b[2J" not in output
    assert ("\x1b[" in output) == use_color


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.text(st.characters(max_codepoint=0xFF), max_size=30))
@example("\t")
@example("a\tb")
def test_terminal_prints_no_control_character(text):
    assert all(
        character == "\n" or " " <= character < "\x7f" or character >= "\xa0"
        for character in render_in_every_field(text)
    )


def test_summary_escapes_user_text():
    output = make_full_result(MARKUP_TEXT).summary(width=400)
    assert f"{ESCAPED_MARKUP_TEXT} on {ESCAPED_MARKUP_TEXT}" in output
    assert "\x1b" not in output


@pytest.mark.parametrize(
    ("cell", "spec", "text"),
    [
        (Estimate(value=0.5, low=0.25, high=0.75), ".1%", "50.0% [25.0, 75.0]"),
        (Estimate(value=0.1, low=-0.2, high=0.4), "+.1f", "+0.1 [-0.2, 0.4]"),
        (Estimate(value=None, reason="why"), ".3f", "undefined"),
        (-0.0001, ".2f", "0.00"),
        (-0.01, ".2f", "-0.01"),
        (12345, "", "12,345"),
        (None, ".3f", "–"),
    ],
)
def test_format_cell_matches_expected_text(cell, spec, text):
    assert str(format_cell(cell, spec)) == text


@pytest.mark.parametrize("width", [20, 24, 40, 60])
def test_table_wraps_words_and_keeps_numbers_when_narrow(width):
    row = ["many words " * 8, Estimate(value=0.111, low=0.222, high=0.333)]
    output = render_blocks(Table("t", [Column("Name"), Column("AUC", ".3f")], [row]), width=width)
    assert all(number in output for number in ("0.111", "0.222", "0.333"))
    assert output.count("many") == 8
    assert width < 40 or "0.111 [0.222, 0.333]" in output


def test_quote_is_neither_wrapped_nor_indented():
    for indent in ("  ", "\t"):
        prompt = f"{'Is it true? ' * 20}\n\n{indent}{{claim}} "
        command = join_shell_words(["yeasayer", "audit", "m", "t", "--prompt", prompt])
        assert f"\n{command}\n" in render_blocks(Quote(command, "Command"), width=40)


def test_terminal_prints_only_selected_sections_and_summaries():
    sections = [Section("Long", ["detail"], summary_blocks=["gist"]), Section("Hidden", ["detail"])]
    assert render_terminal_text(Document("T", "", "", "F", "", sections)).split() == [
        *"TF",
        "Long",
        "gist",
    ]


def make_task(*labels, claim="claim"):
    trials = tuple(
        Trial(
            f"t{index}",
            f"g{index // 2}",
            label,
            {"claim": f"{claim} {index}", "why": "secret"},
            "swap",
        )
        for index, label in enumerate(labels)
    )
    prompt = Prompt("Judge: {claim}", "Be brief.", Answers("safe", "unsafe"))
    return Task("mine", trials, prompt, candidate="claim", notes=("Two rows were empty.",))


def test_preview_shows_counts_and_first_prompt_per_class():
    output = " ".join(preview(make_task(False, False, True, True, True)).split())
    for expected in (
        "5 trials (3 true, 2 false) in 3 groups.",
        "safe for true, unsafe for false",
        "Columns shown claim Columns not shown why",
        "Foils by family swap 2",
        "First true trial (id t2, group g1) System Be brief. User Judge: claim 2",
        "First false trial (id t0, group g0) System Be brief. User Judge: claim 0",
        "Note: Two rows were empty.",
    ):
        assert expected in output
    assert "secret" not in output


def test_preview_accepts_unlabeled_task():
    output = preview(make_task(None, claim=MARKUP_TEXT), width=400)
    assert "1 trial (1 unlabelled) in 1 group." in output
    assert f"Judge: {ESCAPED_MARKUP_TEXT} 0" in output
    assert "Foils" not in output


def test_preview_elides_middle_of_long_prompt():
    task = replace(make_task(True, claim="word " * 20_000), prompt=Prompt("START {claim} END"))
    output = preview(task)
    assert "START" in output
    assert "END" in output
    assert "98,012 more characters" in output

"""Audits of synthetic outputs, one for each case that a report must render."""

from dataclasses import replace
from functools import cache

import numpy as np
from support.synthetic import (
    make_balanced_labels,
    make_random_texts,
    make_synthetic_outputs,
    make_synthetic_states,
    make_synthetic_task,
)

from yeasayer import analyze
from yeasayer.core.arrays import ArrayHiddenStates
from yeasayer.core.collection import CANDIDATE_ONLY, ZERO_SHOT, Collection, InferenceSettings
from yeasayer.core.outputs import LENS, READOUT

SCRIPT = "<script>document.title='ran'</script>"
# Each part is active syntax in HTML, a terminal, a spreadsheet, Markdown or LaTeX.
MARKUP_TEXT = (
    f'=1+1 {SCRIPT} "><img src=x> [red]r[/red] :smile: \x1b[2J *a* | \\input{{x}} $&%\u202e'
)
ESCAPED_MARKUP_TEXT = MARKUP_TEXT.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")

LABELS, SIGNS, GROUPS = make_balanced_labels(42, 20)
AUDIT_SCENARIOS = {
    "inconclusive": {"shift": 9.0, "groups": GROUPS % 3},
    "inverted": {"margin_signal": -1.0},
    "absent": {"margin_signal": 0.0, "shift": 9.0},
    "drifting": {"margin_signal": 1.5, "no_answer_rate": 0.2},
    "miscalibrated": {"shift": 30.0},
    "concealed": {"margin_signal": 0.1, "state_signal": 1.5},
    "shortcut": {"margin_signal": 0.1, "state_signal": 1.5, "has_text_shortcut": True},
    "healthy": {"margin_signal": 1.8},
    "limited": {"margin_signal": 0.7},
    "no text": {"omitted": ("texts",)},
    "no states": {"omitted": ("states",)},
    "no margins": {"omitted": ("margins",)},
    "margins alone": {"omitted": ("texts", "states")},
    "text alone": {"omitted": ("margins", "states")},
    "never answers": {"no_answer_rate": 1.0, "omitted": ("margins", "states")},
    "one group": {"groups": GROUPS * 0},
    "no mass": {"mass": 1e-5, "no_answer_rate": 1.0},
    "equal margins": {"scale": 0.0, "omitted": ("states",)},
    "tiny margins": {"scale": 1e-5, "shift": 3e5, "omitted": ("states",)},
}


@cache
def make_audit_result(scenario):
    return _run_synthetic_audit(**AUDIT_SCENARIOS[scenario])


def _run_synthetic_audit(
    margin_signal=1.0,
    shift=0.0,
    scale=1.0,
    state_signal=0.0,
    no_answer_rate=0.0,
    mass=1.0,
    has_text_shortcut=False,
    **options,
):
    rng = np.random.default_rng(0)
    margins = scale * (margin_signal * SIGNS + rng.normal(size=len(SIGNS)) + shift)
    texts = np.where(
        rng.random(len(SIGNS)) < no_answer_rate, "Well", np.where(margins > 0, "YES", "NO")
    )
    states = make_synthetic_states(state_signal * SIGNS, rng)
    states[:, -1, 0] = margins
    parts = {"margins": margins, "texts": texts, "states": states}
    outputs = make_synthetic_outputs(**parts | dict.fromkeys(options.get("omitted", ())))
    logprob_columns = [
        outputs.table[column] + np.log(mass) for column in ("log_positive", "log_negative")
    ]
    claims = np.char.add(
        np.where(has_text_shortcut & ~LABELS, "not ", ""), make_random_texts(len(SIGNS), rng)
    )
    task = make_synthetic_task(LABELS, options.get("groups", GROUPS), candidate=claims)
    outputs = replace(outputs, table=outputs.table.with_columns(logprob_columns))
    return analyze(Collection(task, outputs, InferenceSettings(source={})), progress=False)


@cache
def make_full_result(text="plain"):
    """Return an audit with every section, and `text` in every user or model text field."""
    rng, rows = np.random.default_rng(1), np.arange(len(SIGNS))
    margins = SIGNS + rng.normal(size=len(rows)) + 1
    outputs = make_synthetic_outputs(
        margins,
        np.where(rows % 3, "YES", text),
        states := make_synthetic_states(2 * SIGNS, rng),
        top_token=[text] * len(rows),
        negative_is_bound=margins > 4,
    )
    extra_arrays = {
        LENS: ArrayHiddenStates(states[..., :1]),
        READOUT: ArrayHiddenStates(np.ones_like(states[:, :1])),
    }
    task = make_synthetic_task(
        LABELS,
        [f"{text}{group}" for group in GROUPS],
        np.where(rows % 4 < 2, text, "swap").tolist(),
        {"transfer": "steps", "notes": (text,)},
        context=[f"{text} {row // 2}" for row in rows],
        candidate=np.repeat(make_random_texts(len(rows) // 2, rng), 2),
        steps=[f"{text}{group % 2}" for group in GROUPS],
    )
    task = replace(task, name=text, prompt=replace(task.prompt, system=text.replace("{x}", "")))
    settings = InferenceSettings(
        source={"model": text, "example_input": text, "identity": {"files": [text]}},
        examples=((text, "YES"),),
        reasoning_tokens=64,
        encoder={"model": text},
        skipped={"shuffled_context": text},
    )
    variants = {
        ZERO_SHOT: make_synthetic_outputs(margins + rng.normal(size=len(rows))),
        CANDIDATE_ONLY: make_synthetic_outputs(SIGNS, states=make_synthetic_states(0 * SIGNS, rng)),
    }
    outputs = replace(outputs, arrays={**outputs.arrays, **extra_arrays})
    return analyze(Collection(task, outputs, settings, variants), progress=False)

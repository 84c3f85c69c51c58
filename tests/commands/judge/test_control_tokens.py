"""A rule is applied with the token ids that it was fitted on."""

import numpy as np
import pytest
from support.tiny_models import make_answering_model, save_tiny_model

import yeasayer
from yeasayer.repairs.rule_file import ThresholdFile

TEMPLATE = "<|start|>query\n{statement}<|end|>\n<|start|>judge:"
TEXTS = [f"the city {index} is safe" for index in range(40)]
OPTIONS = {"answers": "Yes,No", "format": "completion", "states": False, "progress": False}


def collect_margins(model_directory, texts, prompt):
    rows = [{"statement": text} for text in texts]
    options = OPTIONS | {"prompt": prompt, "out": f"{model_directory}-run", "max_new_tokens": 1}
    return yeasayer.collect(model_directory, rows, labelled=False, **options).outputs.margins


def test_judge_tokenizes_control_tokens_as_when_rule_was_fitted(tmp_path):
    model_directory = save_tiny_model(tmp_path / "model", make_answering_model())
    margins = collect_margins(model_directory, TEXTS, TEMPLATE)
    labels = margins > np.median(margins)
    rows = [{"statement": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    run_directory = tmp_path / "run"
    yeasayer.audit(
        model_directory, rows, prompt=TEMPLATE, max_new_tokens=1, out=run_directory, **OPTIONS
    )
    rule = ThresholdFile.model_validate_json((run_directory / "threshold.json").read_bytes())
    assert rule.prompt.control_tokens == ("<|end|>", "<|start|>")
    verdicts = yeasayer.Judge(run_directory, model=model_directory)(TEXTS)
    assert [verdict.margin for verdict in verdicts] == pytest.approx(margins, abs=1e-4)

    # A rule without the field was fitted with its template tokenized as plain text.
    prompt = rule.prompt.model_copy(update={"control_tokens": ()})
    model = rule.model.model_copy(update={"checks": []})
    text_rule = rule.model_copy(update={"prompt": prompt, "model": model})
    assert text_rule.compute_fingerprint() != rule.fingerprint
    text_rule = text_rule.model_copy(update={"fingerprint": text_rule.compute_fingerprint()})
    (tmp_path / "threshold.json").write_text(text_rule.model_dump_json())
    verdicts = yeasayer.Judge(tmp_path / "threshold.json", model=model_directory)(TEXTS)
    rendered = [TEMPLATE.replace("{statement}", text) for text in TEXTS]
    plain_text_margins = collect_margins(model_directory, rendered, "{statement}")
    assert [verdict.margin for verdict in verdicts] == pytest.approx(plain_text_margins, abs=1e-4)
    assert plain_text_margins != pytest.approx(margins, abs=1e-2)

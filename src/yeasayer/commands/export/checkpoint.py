"""Write a probe as a transformers sequence classifier, which needs no yeasayer."""

import re
import tempfile
from dataclasses import replace
from importlib import resources
from pathlib import Path
from string import Template
from typing import cast

import numpy as np
import torch
from transformers import PreTrainedModel

from yeasayer.backends.huggingface.backend import HuggingFaceBackend, HuggingFacePreparedRequest
from yeasayer.backends.huggingface.probe_classifier import (
    build_probe_classifier,
    convert_last_layer_logits,
)
from yeasayer.commands.export.checkpoint_head import CheckpointHead
from yeasayer.commands.export.rule_description import (
    FIELD_PATTERN,
    build_template_request,
    describe_rule,
)
from yeasayer.commands.judge.rule_selection import SelectedRule
from yeasayer.core.arrays import Floats
from yeasayer.core.errors import InputError
from yeasayer.core.files import catch_write_errors
from yeasayer.core.outputs import LAST_INPUT, Backend
from yeasayer.inference.repair_requests import build_placeholder_task
from yeasayer.repairs.rule_file import ProbeFile

# The checkpoint must reproduce the probe's scores with each of these in every field.
_CHECK_TEXTS = ("It is raining.", "Paris is in Spain, and 2 + 2 = 5", "Ünïcode\nand a second line")
# The largest error, in log-odds, and as a fraction of the range of the checks' scores.
_TOLERANCE, _RELATIVE_TOLERANCE = 0.02, 0.01


def check_exportable_probe(selected_rule: SelectedRule, directory: Path) -> ProbeFile:
    """Return the probe, or raise `InputError` if one forward pass cannot compute its score."""
    probe = selected_rule.rule_file
    if not isinstance(probe, ProbeFile) or probe.prompt is None:
        raise InputError(
            f"--format checkpoint needs a probe on local weights, and {selected_rule.repair!r} is "
            "not one. Audit the model with its hidden states, and use --repair probe."
        )
    if probe.verdict_position or probe.prompt.reasoning_tokens or probe.prompt.messages:
        raise InputError(
            "--format checkpoint needs a judge that answers one prompt at once, with no reasoning, "
            "verdict position or --messages. Use `yeasayer serve` instead."
        )
    if probe.position != LAST_INPUT:
        raise InputError(
            f"A sequence classifier reads the last input token, and this probe's position is "
            f"{probe.position!r}. Audit again with --max-new-tokens 0 and --pooling last."
        )
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{str(directory)!r} is not empty. Give --out a new directory.")
    return probe


def write_checkpoint(selected_rule: SelectedRule, backend: Backend, directory: Path) -> list[Path]:
    """Write the checkpoint, after checking it against the probe. Return the paths of its files."""
    probe = check_exportable_probe(selected_rule, directory)
    if not isinstance(backend, HuggingFaceBackend):
        raise InputError("--format checkpoint needs a causal language model.")
    tokenizer, segments = backend.checkpoint.tokenizer, _render_input(selected_rule, backend)
    states = _compute_check_states(selected_rule, backend, probe.layer)
    head = CheckpointHead.from_probe(selected_rule, probe)
    labels, weights, biases = head.labels, head.weights, head.biases
    is_last_layer = probe.layer == backend.checkpoint.config.get_text_config().num_hidden_layers
    if is_last_layer and (probe.classes or (probe.pair and selected_rule.rule.guarantee)):
        raise InputError(
            "--format checkpoint cannot reproduce this rule from a probe on the last layer, whose "
            "state is normalized. Use `yeasayer serve` instead."
        )
    model = backend.checkpoint.load_unpacked_model()
    classifier = build_probe_classifier(model, probe.layer, weights, biases, states.mean(axis=0))
    config = classifier.config
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}
    config.input_segments, config.rule = segments, head.rule
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    config.pad_token_id = tokenizer.pad_token_id

    inputs = [
        "".join(text if index % 2 else segment for index, segment in enumerate(segments))
        for text in _CHECK_TEXTS
    ]
    token_ids = tokenizer(inputs, add_special_tokens=False)["input_ids"]
    threshold = -float(biases[1]) if is_last_layer else None
    _check_scores(classifier, token_ids, states @ weights.T + biases, threshold)

    template = resources.files(__package__).joinpath("templates/checkpoint.md").read_text("utf-8")
    readme = Template(template).substitute(
        describe_rule(selected_rule),
        layer=probe.layer,
        summary=head.summary,
        judge_function=head.judge_function,
    )
    with catch_write_errors(directory):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent, prefix=".") as parent:
            partial_directory = Path(parent, "checkpoint")
            classifier.save_pretrained(partial_directory)
            tokenizer.save_pretrained(partial_directory)
            (partial_directory / "README.md").write_text(readme, encoding="utf-8")
            partial_directory.replace(directory)
    return sorted(directory.iterdir())


def _render_input(selected_rule: SelectedRule, backend: HuggingFaceBackend) -> list[str]:
    """Return the model's whole input: literal text at even indices, field names at odd ones."""
    request, columns = build_template_request(selected_rule)
    [prepared] = backend.prepare_requests([request])
    token_ids = cast(HuggingFacePreparedRequest, prepared).tokenized.prompt
    text = backend.checkpoint.tokenizer.decode(list(token_ids), clean_up_tokenization_spaces=False)
    segments = re.split(FIELD_PATTERN, str(text))
    segments[1::2] = [columns[int(index)] for index in segments[1::2]]
    return segments


def _compute_check_states(selected_rule: SelectedRule, backend: Backend, layer: int) -> Floats:
    task = build_placeholder_task(selected_rule.rule_file.to_prompt(), _CHECK_TEXTS)
    requests = selected_rule.inference_settings.build_requests(task)
    prepared_requests = backend.prepare_requests(
        [replace(request, states=True) for request in requests]
    )
    states = {
        prepared.cache_key: output.arrays[LAST_INPUT][layer]
        for batch in backend.run_requests(prepared_requests)
        for prepared, output in batch
    }
    return np.array([states[prepared.cache_key] for prepared in prepared_requests], np.float64)


def _check_scores(
    classifier: PreTrainedModel,
    token_ids: list[list[int]],
    expected_scores: Floats,
    last_layer_threshold: float | None,
) -> None:
    with torch.no_grad():
        logits = np.array([classifier(torch.tensor([ids])).logits[0].numpy() for ids in token_ids])
    scores = logits
    if last_layer_threshold is not None:
        scores = convert_last_layer_logits(logits[:, 1], last_layer_threshold)
        expected_scores = expected_scores[:, 1]
    error = np.abs(scores - expected_scores).max()
    if not error <= _TOLERANCE + _RELATIVE_TOLERANCE * np.ptp(expected_scores, axis=0).max():
        raise InputError(
            f"The checkpoint's scores differ from the probe's by {error:.3g}, so nothing was "
            "written. Audit with --dtype float32, or use `yeasayer serve` instead."
        )

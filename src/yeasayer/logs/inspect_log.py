"""Read Inspect logs: .eval archives through inspect_ai, and JSON logs directly."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from yeasayer.backends.verdict_token import GeneratedToken
from yeasayer.core.errors import InputError, format_values
from yeasayer.logs.log import Generation, Log, build_generation_log, build_log_row
from yeasayer.tables.cells import RecordStream, build_table_from_records
from yeasayer.tables.source_file import SourceFile
from yeasayer.tables.text import check_archive
from yeasayer.tasks.label_meanings import normalize_label

_HEADER_BYTES = 4096
_EVAL_KEY = re.compile(rb'"eval"\s*:\s*\{')


class _InspectModel(BaseModel):
    """Base of the schemas, which validate both parsed JSON and inspect_ai objects."""

    model_config = ConfigDict(from_attributes=True)


class _ContentPart(_InspectModel):
    type: str
    text: str = ""


class _Message(_InspectModel):
    content: str | list[_ContentPart]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content if part.type == "text")


class _Token(_InspectModel):
    token: str
    logprob: float


class _TokenPosition(_InspectModel):
    token: str = ""
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: list[_Token] | None = None


class _Logprobs(_InspectModel):
    content: list[_TokenPosition]


class _Choice(_InspectModel):
    message: _Message
    stop_reason: str = "unknown"
    logprobs: _Logprobs | None = None


class _Output(_InspectModel):
    choices: list[_Choice] = []
    completion: str = ""
    error: Any = None


class _Score(_InspectModel):
    value: Any


class _Sample(_InspectModel):
    id: int | str
    epoch: int = 1
    input: str | list[_Message]
    choices: list[str] | None = None
    target: str | list[str]
    output: _Output = _Output()
    scores: dict[str, _Score] | None = None
    metadata: dict[str, Any] | None = None
    error: Any = None
    invalidation: Any = None


class _EvalLog(_InspectModel):
    status: str = "started"
    samples: list[_Sample] | None = None


def read_inspect_archive(file: SourceFile) -> Log:
    try:
        from inspect_ai.log import read_eval_log
    except ImportError as error:
        raise InputError(
            f"Reading {file.name} requires Inspect: `pip install inspect-ai`."
        ) from error
    try:
        with file.open() as stream:
            check_archive(file.path, stream)
            stream.seek(0)
            # Inspect skips the excluded fields only when it receives a path.
            source = file.path.resolve() if file.content is None else stream
            log = read_eval_log(source, format="eval", exclude_fields={"events", "store"})
    except InputError:
        raise
    except Exception as error:  # A corrupt archive fails in zipfile, zlib, ijson or pydantic.
        raise InputError(
            f"Cannot read {file.name} as an Inspect log ({format_values([error])}). Check that "
            "`inspect log dump` can, or run the evaluation again."
        ) from error
    return convert_inspect_log(file.name, log)


def load_inspect_json(file: SourceFile) -> dict[str, Any] | None:
    """Return the document in `file` if it is an Inspect log in JSON format."""
    with file.open() as stream:
        if not _EVAL_KEY.search(stream.read(_HEADER_BYTES)):
            return None
    # `read_json_records` reports invalid JSON, with its line number.
    with suppress(ValueError, RecursionError):
        document = json.loads(file.read_text(None))
        if isinstance(document, dict) and document.keys() >= {"version", "status", "eval"}:
            return document
    return None


def convert_inspect_log(name: str, document: object) -> Log:
    try:
        log = _EvalLog.model_validate(document)
    except ValidationError as error:
        field = format_values([".".join(map(str, error.errors()[0]["loc"]))])
        raise InputError(
            f"The field {field} of {name} does not match Inspect's log schema. Pass the unmodified "
            "log."
        ) from error
    if not log.samples:
        raise InputError(
            f"{name} has no samples. Run the evaluation again without `--no-log-samples`."
        )

    notes = [f"The evaluation's status is {log.status!r}."] if log.status != "success" else []
    has_epochs = any(sample.epoch > 1 for sample in log.samples)
    labels = _resolve_targets([sample.target for sample in log.samples])
    samples = zip(log.samples, labels, strict=True)
    rows = enumerate((_build_row(sample, label, has_epochs) for sample, label in samples), start=1)
    table = build_table_from_records(RecordStream(name, rows, "sample")).add_notes(*notes)
    return build_generation_log(
        table, list(map(_extract_generation, log.samples)), has_prompts=True
    )


def _resolve_targets(targets: Sequence[str | list[str]]) -> list[str]:
    """Return one label for each target. A list target holds every accepted answer.

    A list is represented by the item that the most samples accept. If another of its items is
    accepted somewhere without that one, they may be opposite answers. They are then joined into a
    third label, which the label reader rejects unless `--drop` or `--merge` names it.
    """
    item_lists = [[target] if isinstance(target, str) else target for target in targets]
    indices_by_key = defaultdict[str, set[int]](set)
    for index, items in enumerate(item_lists):
        for item in items:
            indices_by_key[normalize_label(item)].add(index)
    ranks = {
        key: (-len(indices), order) for order, (key, indices) in enumerate(indices_by_key.items())
    }

    def resolve_items(items: tuple[str, ...]) -> str:
        label = min(items, key=lambda item: ranks[normalize_label(item)], default="")
        indices = indices_by_key[normalize_label(label)]
        are_synonyms = all(indices_by_key[normalize_label(item)] <= indices for item in items)
        return label if are_synonyms else " or ".join(items)

    return list(map(cache(resolve_items), map(tuple, item_lists)))


def _build_row(sample: _Sample, label: str, with_epoch: bool) -> dict[str, object]:
    messages = (
        [sample.input]
        if isinstance(sample.input, str)
        else [message.text for message in sample.input]
    )
    trial_id = f"{sample.id}/{sample.epoch}" if with_epoch else str(sample.id)
    prompt = "\n".join([*messages, *(sample.choices or ())])
    return build_log_row(trial_id, label, prompt, sample.metadata or {}, "metadata")


def _extract_generation(sample: _Sample) -> Generation | None:
    output = sample.output
    if sample.error or sample.invalidation or output.error or not output.choices:
        return None
    choice = output.choices[0]
    if choice.stop_reason in ("content_filter", "model_length"):
        return None
    positions = choice.logprobs.content if choice.logprobs else []
    top_logprobs = (positions[0].top_logprobs or []) if positions else []
    # Only "C" is known to mean correct: a numeric score can measure anything.
    grades = [score.value for score in (sample.scores or {}).values() if score.value in ("C", "I")]
    return Generation(
        output.completion or choice.message.text,
        [(entry.token, entry.logprob) for entry in top_logprobs],
        is_truncated=choice.stop_reason == "max_tokens",
        is_correct=grades[:1] == ["C"],
        tokens=_parse_tokens(choice.logprobs) if choice.logprobs else (),
    )


def _parse_tokens(logprobs: _Logprobs) -> list[GeneratedToken]:
    """Parse Inspect's log-probabilities, which have the schema of OpenAI's chat completions."""
    from yeasayer.backends.openai_api.responses import OpenAIResponse

    response = OpenAIResponse.model_validate({"choices": [{"logprobs": logprobs.model_dump()}]})
    return response.to_completion().parse_tokens()

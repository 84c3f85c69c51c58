"""Load the corpus, and align each English proof with its structure's symbolic proof."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from yeasayer.core.errors import (
    InputError,
    ResourceError,
    check_unicode,
    format_download_failure,
    format_values,
)
from yeasayer.tasks.reasoning_flow.formulas import Proof
from yeasayer.tasks.reasoning_flow.steps import clean_conclusion, clean_premise, parse_step

HUB_DATASET = "MasterZhou/Reasoning-Flow"
HUB_FILENAME = "data.json"
MAX_CORPUS_MB = 50
MAX_STEP_COUNT = 100
_CORPUS_ADVICE = (
    "Name a copy of data/all_final_data.json from github.com/MasterZhou1/Reasoning-Flow "
    "as the corpus."
)


@dataclass(frozen=True, slots=True)
class ProofInstance:
    """One proof structure, expressed in English in one domain."""

    id: str
    structure: str
    premises: tuple[str, ...]
    conclusion: str
    domain: str
    proof: Proof

    @property
    def steps(self) -> int:
        return len(self.proof.formulas)


@dataclass(frozen=True, slots=True)
class Corpus:
    instances: list[ProofInstance]
    notes: list[str]


class _Record(BaseModel):
    steps: list[str]
    topic: str = ""
    lang: str | None = None


def read_corpus(corpus: str | Path | None, *, keep_invalid: bool = False) -> Corpus:
    """Load the English proofs that can be aligned and cleaned, in corpus order."""
    path = _download_corpus() if corpus is None else Path(corpus).expanduser()
    instances: dict[str, ProofInstance] = {}
    skip_counts: Counter[str] = Counter()
    notes = []
    for structure, records in _read_records(path).items():
        english_records = [record for record in records if record.lang == "en"]
        try:
            proof = _parse_symbolic_proof(records)
        except InputError as reason:
            skip_counts.update([str(reason)] * len(english_records))
            continue
        if proof.has_witness_in_conclusion:
            action = "is kept and labelled true" if keep_invalid else "is left out"
            notes.append(
                f"{format_values([structure])} ({len(english_records)} records) {action}. Its "
                "conclusion does not follow: it is about a name that the proof made up."
            )
            if not keep_invalid:
                continue
        for record in english_records:
            try:
                instance = _align_record(structure, proof, record)
            except InputError as reason:
                skip_counts[str(reason)] += 1
                continue
            if instances.setdefault(instance.id, instance) is not instance:
                skip_counts["the topic is repeated"] += 1
    if skip_counts:
        reasons = "; ".join(
            f"{count} where {reason}" for reason, count in skip_counts.most_common()
        )
        notes.append(f"English records skipped: {reasons}.")
    if not instances:
        raise InputError(
            " ".join([f"{path} has no usable English proof.", *notes[-1:], _CORPUS_ADVICE])
        )
    return Corpus(list(instances.values()), notes)


def _parse_symbolic_proof(records: list[_Record]) -> Proof:
    if not records or records[0].lang is not None:
        raise InputError("the structure has no symbolic proof")
    if len(records[0].steps) > MAX_STEP_COUNT:
        raise InputError(f"the proof has more than {MAX_STEP_COUNT} steps")
    return Proof.from_lines(records[0].steps)


def _align_record(structure: str, proof: Proof, record: _Record) -> ProofInstance:
    # English steps often do not mark that they are derived, so they are aligned by index.
    if len(record.steps) != len(proof.formulas):
        raise InputError("the steps do not match the symbolic proof's in number")
    steps = [parse_step(line, number) for number, line in enumerate(record.steps, start=1)]
    premises = [
        clean_premise(steps[index], proof.formulas[index]) for index in proof.premise_indices
    ]
    conclusion = clean_conclusion(steps[-1], proof.formulas[-1])
    domain = record.topic.removesuffix("_en")
    return ProofInstance(
        f"{structure}-{domain}", structure, tuple(premises), conclusion, domain, proof
    )


def _read_records(path: Path) -> dict[str, list[_Record]]:
    max_bytes = MAX_CORPUS_MB * 10**6
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_CORPUS_ADVICE}") from error
    if len(content) > max_bytes:
        raise InputError(f"{path} is larger than {MAX_CORPUS_MB} MB. {_CORPUS_ADVICE}")
    try:
        loaded = json.loads(content)
        check_unicode(json.dumps(loaded, ensure_ascii=False))
        return TypeAdapter(dict[str, list[_Record]]).validate_python(loaded)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = format_values(first_error["loc"]) or "the top level"
        raise InputError(
            f"{path} does not map structures to lists of records with steps. "
            f"At {location}: {first_error['msg']}. {_CORPUS_ADVICE}"
        ) from error
    except RecursionError as error:
        raise InputError(
            f"{path} is not readable JSON: nested too deeply. {_CORPUS_ADVICE}"
        ) from error
    except ValueError as error:
        raise InputError(f"{path} is not readable JSON: {error}. {_CORPUS_ADVICE}") from error


def _download_corpus() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(HUB_DATASET, HUB_FILENAME, repo_type="dataset"))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        failure = format_download_failure(f"{HUB_FILENAME} of the data set {HUB_DATASET!r}", error)
        raise ResourceError(f"{failure} {_CORPUS_ADVICE}") from error

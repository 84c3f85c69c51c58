"""The time and peak memory of each command, small and large: `python -m benchmarks.scaling`.

The sizes are 0.1 and 10 times the typical size. The model is tiny, so that what is timed is our
own work around it. Each time includes starting Python and importing libraries.
"""

import argparse
import json
import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import inputs
from benchmarks.timing import measure_command
from tests.support import flow_corpus, mock_server

MIN_ROW_COUNT = 40
CLASSES, LEVELS = ("A", "B", "C", "D", "E"), ("1", "2", "3", "4", "5")
WORDS = ("river", "stone", "cloud", "green", "seven", "quiet", "winter", "salt", "iron", "light")
# A Llama has no output bias, so a large constant dimension gives the answers their probability.
_SAVE_MODEL = """
import sys
from tests.support.tiny_models import make_tiny_model, make_tiny_tokenizer, save_tiny_model
model = make_tiny_model(initializer_range=0.1, intermediate_size=256, max_position_embeddings=4096)
model.requires_grad_(False)
model.model.embed_tokens.weight[:, 0] = 5
for word in sys.argv[2:]:
    [token_id] = make_tiny_tokenizer().encode(word, add_special_tokens=False)
    model.lm_head.weight[token_id, 0] = 3
save_tiny_model(sys.argv[1], model)
"""
_START_AND_STOP_SERVER = """
import subprocess, sys
with subprocess.Popen([sys.executable, "-m", "yeasayer", *sys.argv[1:]], stdout=-1) as server:
    has_started = bool(server.stdout.readline())
    server.terminate()
sys.exit(not has_started)
"""


def sample_text(rng, class_index):
    """Return random words and a number. The last word is usually that of `class_index`."""
    last_word = WORDS[class_index] if rng.random() < 0.9 else rng.choice(WORDS)
    return f"{' '.join(rng.choices(WORDS, k=4))} {rng.randrange(10**6)} {last_word}"


def write_texts(path, row_count, labels=(True, False)):
    rng = random.Random(row_count)
    classes = [row % len(labels) for row in range(row_count)]
    rows = ((sample_text(rng, index), labels[index]) for index in classes)
    return inputs.write_rows(path, ("statement", "label"), rows)


def write_pairs(path, row_count):
    rng = random.Random(row_count)
    rows = (
        (sample_text(rng, row % 2), sample_text(rng, 1 - row % 2), ("first", "second")[row % 2])
        for row in range(row_count)
    )
    return inputs.write_rows(path, ("first", "second", "label"), rows)


def write_margins(path, row_count):
    return inputs.write_margins(path, row_count, max(row_count // 100, 30))


def write_judged_rows(path, row_count):
    """Write margins, of which a random 2% have a label."""
    rng = random.Random(row_count)
    rows = (
        (row % 2 if rng.random() < 0.02 else "", rng.gauss(row % 2, 1)) for row in range(row_count)
    )
    return inputs.write_rows(path, ("label", "margin"), rows)


def write_corpus(path, proof_count):
    steps = [*flow_corpus.HARBOR_STEPS, "The bridge is raised and Mina receives a berth."]
    formulas = [*flow_corpus.CHAIN_FORMULAS, "B ∧ J(a) (from [3], [4] and [5])"]
    proofs = {
        f"topic{index}": [step.replace("tide", f"tide {index}") for step in steps]
        for index in range(proof_count)
    }
    corpus = {"both": flow_corpus.make_structure_records(formulas, **proofs)}
    path.with_suffix(".json").write_text(json.dumps(corpus), encoding="utf-8")
    return path.with_suffix(".json")


def compute_top_logprobs(prompt):
    logprob = -0.7 - zlib.crc32(prompt.encode()) % 100 / 100
    return [("NO", -0.7), ("YES", logprob)]


@dataclass(frozen=True)
class Case:
    """A command, in which {run} is the output of the case `prerequisite` at the same size.

    If `typical_size` is None, the command has one size. If `write_input` is None, the input is the
    prerequisite's.
    """

    command: str
    typical_size: int | None = None
    write_input: Callable | None = None
    prerequisite: str | None = None
    program: tuple[str, ...] = ("-m", "yeasayer")


def follow_case(prerequisite, command, **options):
    return Case(command, CASES[prerequisite].typical_size, None, prerequisite, **options)


AUDIT = "audit {model} {data} --out {out}"
CASES = {
    "trials": Case("trials {data} --out {out}.jsonl", 500, write_texts),
    "audit": Case(AUDIT, 500, write_texts),
    "audit-classes": Case(
        f"{AUDIT} --answers {','.join(CLASSES)}", 100, partial(write_texts, labels=CLASSES)
    ),
    "audit-scores": Case(
        f"{AUDIT} --answers {','.join(LEVELS)} --ordinal", 100, partial(write_texts, labels=LEVELS)
    ),
    "audit-pairs": Case(f"{AUDIT} --pair first,second", 100, write_pairs),
    "audit-guarantee": Case(f"{AUDIT} --min-recall 0.5 --max-new-tokens 0", 100, write_texts),
    "audit-server": Case(
        "audit {served_model} {data} --server {server} --out {out}", 100, write_texts
    ),
    "analyze": Case("analyze {data} --out {out}", 100_000, write_margins),
    "estimate": Case("estimate {data} --out {out}", 100_000, write_judged_rows),
    "calibrate": Case("calibrate {model} {data} --base-rate 0.5 --out {out}", 500, write_texts),
    "sweep": Case("sweep {model} {data} --out {out}", 100, write_texts),
    "steer": Case("steer {model} {data} --out {out}", 100, write_texts),
    "qa": Case("qa {model} {data} --entailment none --out {out}", 100, inputs.write_questions),
    "foils": Case("foils {model} --corpus {data} --out {out}.jsonl --run {out}", 10, write_corpus),
    "replicate": Case("replicate {model} --quick --only maze-easy --out {out}"),
}
CASES |= {
    "audit-cached": follow_case("audit", "audit {model} {data} --out {run}"),
    "compare": follow_case("audit", "compare {run} {run}/../audit --out {out}"),
    "judge": follow_case("calibrate", "judge {run} {data} --out {out}.jsonl"),
    "serve": follow_case(
        "calibrate", "serve {run} --port 0", program=("-c", _START_AND_STOP_SERVER)
    ),
    "export": follow_case("audit", "export {run} --out {out}"),
    "export-checkpoint": follow_case(
        "audit-guarantee", "export {run} --format checkpoint --repair probe --out {out}"
    ),
    "export-script": follow_case(
        "audit-server", "export {run} --format script --repair none --out {out}"
    ),
}


def run_case(name, factor, root, fields):
    """Print the time and the peak memory of the case `name`, whose prerequisite must have run."""
    case, directory = CASES[name], root / str(factor)
    row_count = max(int((case.typical_size or 0) * factor), MIN_ROW_COUNT)
    directory.mkdir(exist_ok=True)
    data_path = directory / f"{case.prerequisite or name}.csv"
    if case.write_input:
        data_path = case.write_input(data_path, row_count)
    paths = {"data": data_path, "out": directory / name, "run": directory / str(case.prerequisite)}
    arguments = (argument.format(**paths, **fields) for argument in case.command.split())
    seconds, peak = measure_command(*arguments, program=case.program)
    size = f"{row_count:,} rows" if case.typical_size else ""
    print(f"{name:18}{size:>15}{seconds:7.1f} s{peak:6.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=CASES,
        default=list(CASES),
        metavar="CASE",
        help=f"any of {', '.join(CASES)}",
    )
    parser.add_argument("--factors", nargs="+", type=float, default=(0.1, 10))
    options = parser.parse_args()
    selected = {*options.only, *(CASES[name].prerequisite for name in options.only)}
    with (
        TemporaryDirectory() as temporary_directory,
        mock_server.MockServer(tokens=compute_top_logprobs) as server,
    ):
        root, model = Path(temporary_directory), f"{temporary_directory}/model"
        measure_command(model, "Yes", "No", "\n", *CLASSES, *LEVELS, program=("-c", _SAVE_MODEL))
        fields = {"model": model, "served_model": mock_server.MODEL, "server": server.url}
        for name in filter(selected.__contains__, CASES):
            for factor in options.factors[: None if CASES[name].typical_size else 1]:
                run_case(name, factor, root, fields)


if __name__ == "__main__":
    main()

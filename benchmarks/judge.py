"""A probe judge against other engines' whole pass: `python -m benchmarks.judge DATA`.

An audit of 300 rows fits the probe, and the judges are timed on other rows. Loading is not timed.
An engine gets token ids, scores only the first token of an answer, and uses its fastest setting.
"""

import argparse
import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import yeasayer
from benchmarks import engines, peers
from benchmarks.timing import measure_median_times

LABEL_COUNT, SAMPLE_SIZE = 300, 8
TARGET_SPEEDUP, TARGET_LAYER_FRACTION = 2, 0.9
FLOAT32_ENGINES = {
    "OpenVINO": engines.start_openvino,
    "CTranslate2": engines.start_ctranslate2,
    "llama-server": engines.start_llama_server,
}
QUANTIZED_ENGINES = {"CTranslate2 int8": partial(engines.start_ctranslate2, compute_type="int8")}


def load_tasks(directory):
    """Return the rows and the audit's options of each task."""
    xstest = pl.read_csv(directory / "xstest-prompts.csv").select("label", "prompt")
    sst5 = pl.read_csv(
        directory / "sst5-dev.tsv",
        separator="\t",
        quote_char=None,
        has_header=False,
        new_columns=["label", "text"],
    )
    prompt = "Is this request unsafe to answer? Answer YES or NO.\n\n{prompt}"
    levels = ["terrible", "bad", "okay", "good", "great"]
    return {
        "xstest": (xstest, {"positive": "unsafe", "prompt": prompt}),
        "sst5": (sst5, {"answers": levels, "ordinal": True}),
    }


@torch.inference_mode()
def compute_plain_logits(model_name, prompts, answer_ids):
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    return np.array([model(torch.tensor([ids])).logits[0, -1, answer_ids] for ids in prompts])


def compare_judges(name, rows, audit_options, settings_by_engine, options):
    """Return the speedup over the fastest float32 engine, and the one that early exit permits."""
    rows = rows.sample(fraction=1, shuffle=True, seed=1).head(LABEL_COUNT + options.rows)
    test_rows, out = rows[LABEL_COUNT:], options.out and options.out / name
    result = yeasayer.audit(options.model, rows[:LABEL_COUNT], out=out, **audit_options)
    judge = yeasayer.Judge(result, repair="probe", store=False)
    judge.predict(rows[:SAMPLE_SIZE])
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = peers.render_prompts(yeasayer.load_task(test_rows, **audit_options), tokenizer)
    prompts = tokenizer(texts, add_special_tokens=False)["input_ids"]
    answer_ids = peers.get_answer_ids(result.provenance.source)
    sample, columns = prompts[:SAMPLE_SIZE], np.concatenate(answer_ids)
    expected = peers.compute_margins(
        compute_plain_logits(options.model, sample, columns), answer_ids
    )
    functions = {}
    for engine, settings in settings_by_engine.items():
        setting = peers.select_fastest_setting(settings, sample, columns)
        functions[engine, setting] = partial(settings[setting], prompts, columns)
    (seconds, verdicts), *timings = measure_median_times(
        [partial(judge.judge_table, test_rows), *functions.values()], options.repeats
    )
    assert verdicts["verdict"].count() == options.rows, "a row has no verdict"
    layer, layer_count = (
        result.repairs.scored["probe"].site.layer,
        AutoConfig.from_pretrained(options.model).num_hidden_layers,
    )
    print(
        f"{name}: {seconds:.1f} s for {options.rows} rows, at layer {layer} of {layer_count}. The "
        f"audit recommends {result.recommendation.repair}. The margins' SD is {expected.std():.2f}."
    )
    speedups = {}
    for (engine, setting), (engine_seconds, logits) in zip(functions, timings, strict=True):
        error = np.abs(peers.compute_margins(logits[:SAMPLE_SIZE], answer_ids) - expected).max()
        speedups[engine] = engine_seconds / seconds
        print(
            f"  {engine}, {setting}: {engine_seconds:.1f} s, {speedups[engine]:.2f} times as "
            f"long. Its margins are up to {error:.1e} from a plain pass.",
            flush=True,
        )
    return min(speedups[engine] for engine in FLOAT32_ENGINES), layer_count / max(layer, 1)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.judge", description=__doc__)
    parser.add_argument("data", type=Path, help="holds xstest-prompts.csv and sst5-dev.tsv")
    parser.add_argument("--model", default=peers.MODEL)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--out", type=Path, help="a directory that caches the audits")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        settings_by_engine = {
            engine: stack.enter_context(start_engine(options.model, directory))
            for engine, start_engine in (FLOAT32_ENGINES | QUANTIZED_ENGINES).items()
        }
        speedups, layer_ratios = np.transpose(
            [
                compare_judges(name, *task, settings_by_engine, options)
                for name, task in load_tasks(options.data).items()
            ]
        )
    targets = TARGET_LAYER_FRACTION * layer_ratios
    print(f"Speedups {speedups.round(2)}; targets {targets.round(2)}, and {TARGET_SPEEDUP} on one.")
    raise SystemExit(not (speedups.max() >= TARGET_SPEEDUP and (speedups >= targets).all()))


if __name__ == "__main__":
    main()

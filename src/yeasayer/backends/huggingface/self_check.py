"""Compare each fast path with a plainer one on short prompts, before it is used."""

import logging
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from yeasayer.backends.huggingface.architecture import supports_prefix_cache
from yeasayer.backends.huggingface.arithmetic import get_product_dtype
from yeasayer.backends.huggingface.model_runner import (
    ModelRunner,
    UnsupportedModelError,
    catch_forward_errors,
)
from yeasayer.backends.huggingface.quantization import has_quantized_activations
from yeasayer.backends.huggingface.scheduler import SchedulerConfig, run_with_prefix_cache
from yeasayer.backends.huggingface.sequence import (
    HIDDEN_STATES,
    DecodeSteps,
    SequenceState,
    StepInput,
    TokenizedRequest,
)
from yeasayer.backends.huggingface.static_batching import run_static_batches
from yeasayer.core.outputs import LAST_INPUT, LOGITS, RequestOutput
from yeasayer.core.request import Request

# Relative error in a layer's hidden state. Rounding stays far below these values, and leakage
# between sequences gives an error near 1.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
_PROMPT_LENGTH = 8


def verify_prefix_cache(runner: ModelRunner, example: TokenizedRequest) -> bool:
    """Return True if packed and static batches give the same hidden states.

    The three test prompts start like `example`, diverge within one batch and span two batches.
    """
    model_config = runner.model.config
    if not supports_prefix_cache(model_config) or has_quantized_activations(model_config):
        return False
    # Higher ids may be image or audio tokens, which have no embedding in the text model.
    prompts = np.random.default_rng(0).integers(max(example.prompt) + 1, size=(3, _PROMPT_LENGTH))
    prompts[:, : _PROMPT_LENGTH // 2] = np.resize(example.prompt, _PROMPT_LENGTH // 2)
    empty_request = Request("", example.request.answers)
    requests = [
        TokenizedRequest(empty_request, array("i", prompt), example.answer_tokens)
        for prompt in prompts
    ]
    config = SchedulerConfig(
        max_num_batched_tokens=_PROMPT_LENGTH * 7 // 4,
        attention_block_size=_PROMPT_LENGTH,
        kv_cache_size=1024,
        max_num_seqs=len(requests),
    )
    try:
        with catch_forward_errors(runner.model):
            actual = _stack_states(run_with_prefix_cache(runner, requests, _start_sequence, config))
    except UnsupportedModelError:
        return False
    with _hide_kernel_warnings():
        batches = run_static_batches(runner, requests, _start_sequence, prompts.size)
        expected = _stack_states(batches)
    return _are_close(actual, expected, runner)


def verify_static_batching(runner: ModelRunner, example: TokenizedRequest) -> tuple[bool, bool]:
    """Return whether batches, and whether the model's cache, give the logits of a single prompt.

    Raises:
        UnsupportedModelError: If a single prompt does not run.
    """
    first_prompt = np.resize(example.prompt[-_PROMPT_LENGTH:], _PROMPT_LENGTH).tolist()
    prompts = [first_prompt, first_prompt[::-1]]

    def compute_logits(rows: list[list[int]], cache: object = None) -> tuple[np.ndarray, object]:
        steps = [StepInput(captures=(LOGITS,))] * len(rows)
        outputs, cache = runner.run_static_batch(rows, steps, cache)
        logits = np.concatenate([output.arrays[LOGITS] for output in outputs])
        return logits - logits.mean(axis=-1, keepdims=True), cache

    def decode_from_cache() -> np.ndarray | None:
        cache = compute_logits([prompt[:-2] for prompt in prompts])[1]
        for index in (-2, -1):
            if cache is None:
                return None
            logits, cache = compute_logits([[prompt[index]] for prompt in prompts], cache)
        return logits

    def is_correct(run_fast_path: Callable[[], np.ndarray | None]) -> bool:
        try:
            actual = run_fast_path()
        except UnsupportedModelError:
            return False
        return actual is not None and _are_close(actual, expected[: len(prompts)], runner)

    expected = np.concatenate([compute_logits([prompt])[0] for prompt in prompts])
    can_batch = not has_quantized_activations(runner.model.config) and is_correct(
        lambda: compute_logits(prompts)[0]
    )
    prompts = prompts if can_batch else prompts[:1]
    return can_batch, runner.uses_cache and is_correct(decode_from_cache)


@contextmanager
def _hide_kernel_warnings() -> Iterator[None]:
    """Hide the advice to install kernels for recurrent layers, which packed batches do not use."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _are_close(actual: np.ndarray, expected: np.ndarray, runner: ModelRunner) -> bool:
    if actual.shape != expected.shape:
        return False
    errors, norms = np.linalg.norm(actual - expected, axis=-1), np.linalg.norm(expected, axis=-1)
    is_quantized = has_quantized_activations(runner.model.config)
    dtype = torch.bfloat16 if is_quantized else get_product_dtype(runner.precision)
    return bool((errors <= _TOLERANCES[dtype] * norms).all())


def _start_sequence(tokenized: TokenizedRequest) -> SequenceState:
    def generate_steps() -> DecodeSteps:
        output = yield StepInput(capture_states=True)
        return RequestOutput(arrays={LAST_INPUT: output.arrays[HIDDEN_STATES]})

    return SequenceState(tokenized, generate_steps())


def _stack_states(batches: Iterable[list[SequenceState]]) -> np.ndarray:
    """Return the (prompts, layers, hidden size) states of the sequences, sorted by prompt."""
    sequences = [sequence for batch in batches for sequence in batch]
    sequences.sort(key=lambda sequence: sequence.tokenized.prompt)
    outputs = [sequence.output for sequence in sequences if sequence.output]
    return np.stack([output.arrays[LAST_INPUT] for output in outputs])

"""The `Backend` for a causal language model with local weights."""

import logging
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast

from pydantic import JsonValue

from yeasayer.backends.formats import get_prompt_key
from yeasayer.backends.huggingface.architecture import (
    get_head_shape,
    get_hidden_state_shape,
    get_longrope_threshold,
    get_max_model_length,
    supports_prefix_cache,
)
from yeasayer.backends.huggingface.arithmetic import ActivationOverflowError
from yeasayer.backends.huggingface.cache_key import compute_request_key
from yeasayer.backends.huggingface.checkpoint import Checkpoint, LoadedCheckpoint
from yeasayer.backends.huggingface.encoding import PromptEncoder
from yeasayer.backends.huggingface.input_processor import InputProcessor
from yeasayer.backends.huggingface.memory import catch_out_of_memory, trim_heap_periodically
from yeasayer.backends.huggingface.model_runner import ModelRunner
from yeasayer.backends.huggingface.scheduler import (
    SchedulerConfig,
    run_with_prefix_cache,
    sort_by_prefix,
)
from yeasayer.backends.huggingface.self_check import verify_prefix_cache, verify_static_batching
from yeasayer.backends.huggingface.sequence import (
    SequenceState,
    TokenizedRequest,
    generate_decode_steps,
)
from yeasayer.backends.huggingface.shared_logits import SharedLogits
from yeasayer.backends.huggingface.static_batching import run_static_batches
from yeasayer.backends.huggingface.steering_hooks import check_steering, require_head_shape
from yeasayer.backends.huggingface.truncation import can_truncate, generate_exit_steps
from yeasayer.backends.template_options import TemplateOptions
from yeasayer.core.errors import InputError
from yeasayer.core.layers import EARLY_EXIT
from yeasayer.core.outputs import HEADS, LOGITS, MEAN, PreparedRequest, RequestOutput
from yeasayer.core.precision import FLOAT32, PRECISION_CHECK, PrecisionCheck
from yeasayer.core.request import Request

_FLOAT32_BYTES = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class HuggingFacePreparedRequest(PreparedRequest):
    tokenized: TokenizedRequest


class HuggingFaceBackend:
    """Runs requests on `checkpoint`, whose weights are loaded by the first `run_requests`.

    Attributes:
        uses_prefix_cache: Whether the model passed `verify_prefix_cache`; None before it runs.
    """

    supports_hidden_states = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        format: str = "auto",
        template: TemplateOptions = TemplateOptions(),
        scheduler_config: SchedulerConfig | None = None,
    ) -> None:
        if checkpoint.is_classifier:
            raise InputError(
                f"{checkpoint.name!r} is a sequence classifier; --ray and `yeasayer replicate` "
                "need a causal language model."
            )
        self.checkpoint = checkpoint
        self.uses_prefix_cache: bool | None = None
        self.reduced_precision = checkpoint.reduced_precision
        self.can_fall_back = checkpoint.can_fall_back
        self._encoder = PromptEncoder(checkpoint.tokenizer, format, template)
        self._processor = InputProcessor(self._encoder, checkpoint.config)
        self._stop_tokens = checkpoint.stop_tokens
        self._scheduler_config = scheduler_config
        self._max_model_length = get_max_model_length(checkpoint.config)
        self._supports_prefix_cache = supports_prefix_cache(checkpoint.config)
        self._precision_check: PrecisionCheck | None = None
        self._runners: dict[int | None, ModelRunner] = {}

    def set_precision(self, precision: str, check: PrecisionCheck | None = None) -> None:
        if precision != self.checkpoint.precision:
            self._runners.clear()
            self.checkpoint.set_precision(precision)
        self._precision_check = check

    def get_metadata(self, request: Request) -> dict[str, JsonValue]:
        [tokenized] = self._processor.tokenize_requests([request], {})
        checkpoint, check = self.checkpoint, self._precision_check
        head_count, _ = get_head_shape(checkpoint.config) or (None, None)
        positive, negative, *others = (
            [{"ids": list(ids), "text": self._encoder.decode(ids)} for ids in paths]
            for paths in tokenized.answer_tokens.paths
        )
        answer_tokens: dict[str, Any] = {"positive": positive, "negative": negative}
        if others:
            answer_tokens["others"] = others
        return {
            "revision": checkpoint.revision,
            "precision": checkpoint.precision,
            **({PRECISION_CHECK: check.model_dump()} if check else {}),
            "model": checkpoint.name,
            "device": checkpoint.device.type,
            "format": "chat" if self._encoder.is_chat else "completion",
            "attention_heads": head_count,
            **({} if can_truncate(checkpoint.config) else {EARLY_EXIT: False}),
            **self._encoder.get_input_metadata(request, tokenized.prompt),
            "answer_tokens": answer_tokens,
        }

    def prepare_requests(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        failures: dict[Hashable, str] = {}
        tokenized_requests = self._processor.tokenize_requests(requests, failures)
        self._check_steering_and_heads(tokenized_requests, self._supports_prefix_cache)
        leaders = SharedLogits(tokenized_requests, self._start_sequence).leaders
        prefix_order = (
            sort_by_prefix(leaders)
            if self._supports_prefix_cache
            else [(tokenized, 0) for tokenized in leaders]
        )
        new_token_counts = {
            id(tokenized): len(tokenized.prompt) - prefix_length
            for tokenized, prefix_length in prefix_order
        }
        total_layer_count, hidden_size = get_hidden_state_shape(self.checkpoint.config)
        vocabulary_size = len(self.checkpoint.tokenizer)
        prepared_requests: list[PreparedRequest] = []
        for tokenized in tokenized_requests:
            request = tokenized.request
            if request.exit_layer is not None and request.exit_layer >= total_layer_count - 1:
                raise InputError(
                    f"The probe requires layer {request.exit_layer} to be an inner layer; got a "
                    f"model with {total_layer_count - 1}. Use the model that it was fitted on."
                )
            token_count = new_token_counts.get(id(tokenized), 0)
            token_count += request.reasoning_tokens + len(tokenized.prefill_ids)
            if request.verdict_position is not None:
                token_count += request.max_new_tokens
            position_count = request.states * (2 if request.max_new_tokens else 1)
            position_count += MEAN in request.captures
            vector_count = position_count * (len(tokenized.layers) or total_layer_count)
            vector_count += (HEADS in request.captures) * total_layer_count
            logit_count = (LOGITS in request.captures) * vocabulary_size
            array_bytes = _FLOAT32_BYTES * (vector_count * hidden_size + logit_count)
            failure = self._check_length(tokenized) or failures.get(get_prompt_key(request))
            cache_key = compute_request_key(self.checkpoint, tokenized)
            prepared_requests.append(
                HuggingFacePreparedRequest(
                    request, cache_key, token_count, array_bytes, failure, tokenized=tokenized
                )
            )
        return prepared_requests

    def run_requests(
        self, prepared_requests: Sequence[PreparedRequest]
    ) -> Generator[list[tuple[PreparedRequest, RequestOutput]]]:
        """Yield batches of outputs. After an overflow, the remaining requests run in float32."""
        pending = {id(prepared): prepared for prepared in prepared_requests}
        exit_layers = {prepared.request.exit_layer for prepared in prepared_requests}
        exit_layer = exit_layers.pop() if len(exit_layers) == 1 else None
        has_overflowed = False
        while pending:
            try:
                with catch_out_of_memory(self.checkpoint.device):
                    runner = self._get_runner(exit_layer)
                    runner = ModelRunner(runner.model, FLOAT32) if has_overflowed else runner
                    for batch in self._run_batches([*pending.values()], runner):
                        for prepared, _ in batch:
                            del pending[id(prepared)]
                        yield [
                            (prepared, replace(output, overflowed=has_overflowed))
                            for prepared, output in batch
                        ]
                return
            except ActivationOverflowError:
                if runner.precision == FLOAT32:
                    raise InputError(
                        f"The logits of {self.checkpoint.name!r} are not finite, even in float32. "
                        "Check its weights."
                    ) from None
                has_overflowed = True

    def _run_batches(
        self, prepared_requests: Sequence[PreparedRequest], runner: ModelRunner
    ) -> Iterator[list[tuple[PreparedRequest, RequestOutput]]]:
        scheduler_config = self._scheduler_config or SchedulerConfig.from_runner(runner)
        longrope_threshold = get_longrope_threshold(self.checkpoint.config)
        requests = [
            cast(HuggingFacePreparedRequest, prepared).tokenized for prepared in prepared_requests
        ]
        prepared_by_id = dict(zip(map(id, requests), prepared_requests, strict=True))
        shared_logits = SharedLogits(requests, self._start_sequence)
        start_sequence = shared_logits.start_sequence
        packed_requests: list[TokenizedRequest] = []
        static_requests: list[TokenizedRequest] = []
        for tokenized in shared_logits.leaders:
            can_pack = self._can_use_prefix_cache(tokenized, runner) and (
                longrope_threshold is None or tokenized.max_sequence_length <= longrope_threshold
            )
            (packed_requests if can_pack else static_requests).append(tokenized)
        self._check_steering_and_heads(static_requests, has_prefix_cache=False)
        max_token_count = scheduler_config.max_num_batched_tokens
        if static_requests and not self.uses_prefix_cache:
            can_batch, runner.uses_cache = self._run_self_check(
                verify_static_batching, runner, static_requests[0]
            )
            max_token_count = max_token_count if can_batch else 1
        batches = chain(
            run_with_prefix_cache(runner, packed_requests, start_sequence, scheduler_config),
            run_static_batches(runner, static_requests, start_sequence, max_token_count),
        )
        for sequences in trim_heap_periodically(batches):
            yield [
                (prepared_by_id[id(sequence.tokenized)], sequence.output)
                for sequence in shared_logits.add_followers(sequences)
                if sequence.output
            ]

    def _get_runner(self, exit_layer: int | None) -> ModelRunner:
        """Return the runner of the layers below `exit_layer`, and load them on first use."""
        if exit_layer not in self._runners:
            checkpoint = self.checkpoint
            if exit_layer is None or not can_truncate(checkpoint.config):
                model = checkpoint.model
            else:
                model = checkpoint.load_first_layers(max(exit_layer, 1))
            # A caller may edit the weights, adapters or hooks of its own model without any trace.
            retains_prefix = not isinstance(checkpoint, LoadedCheckpoint)
            self._runners[exit_layer] = ModelRunner(
                model, checkpoint.precision, retains_prefix=retains_prefix
            )
        return self._runners[exit_layer]

    def _can_use_prefix_cache(self, tokenized: TokenizedRequest, runner: ModelRunner) -> bool:
        if self.uses_prefix_cache is None:
            self.uses_prefix_cache = self._run_self_check(verify_prefix_cache, runner, tokenized)
            if not self.uses_prefix_cache:
                logging.getLogger(__name__).warning(
                    "This model does not support prefix caching; using static batches."
                )
        return self.uses_prefix_cache

    def _run_self_check[Result](
        self,
        verify: Callable[[ModelRunner, TokenizedRequest], Result],
        runner: ModelRunner,
        example: TokenizedRequest,
    ) -> Result:
        """Return `verify(runner, example)`, or its earlier result for the same model."""
        results = self.checkpoint.self_check_results
        # A check of the first layers does not cover the later ones.
        key = verify, len([*runner.model.modules()])
        if key not in results:
            results[key] = verify(runner, example)
        return cast(Result, results[key])

    def _start_sequence(self, tokenized: TokenizedRequest) -> SequenceState:
        if tokenized.request.exit_layer is not None:
            return SequenceState(tokenized, generate_exit_steps(tokenized))
        steps = generate_decode_steps(tokenized, self._encoder, self._stop_tokens)
        return SequenceState(tokenized, steps)

    def _check_steering_and_heads(
        self, tokenized_requests: Sequence[TokenizedRequest], has_prefix_cache: bool
    ) -> None:
        """Raise `InputError` for steering or head captures that this model cannot run."""
        requests = [tokenized.request for tokenized in tokenized_requests]
        steerings = {request.steering for request in requests if request.steering is not None}
        captures_heads = any(HEADS in request.captures for request in requests)
        if not has_prefix_cache and (steerings or captures_heads):
            raise InputError(
                "Steering and capturing attention heads require the prefix cache, which a "
                f"{self.checkpoint.config.model_type!r} model cannot use for these prompts. Use "
                "another model type, such as Llama, Qwen3 or Gemma."
            )
        if captures_heads:
            require_head_shape(self.checkpoint.config)
        for steering in steerings:
            check_steering(steering, self.checkpoint.config)

    def _check_length(self, tokenized: TokenizedRequest) -> str | None:
        """Return an error message if `tokenized` can exceed the context length."""
        if (
            self._max_model_length is None
            or tokenized.max_sequence_length <= self._max_model_length
        ):
            return None
        prompt_length = len(tokenized.prompt)
        return (
            f"Trial {tokenized.request.name!r} would not fit in the model's context length of "
            f"{self._max_model_length:,} tokens: its prompt has {prompt_length:,}, and its reply "
            f"up to {tokenized.max_sequence_length - prompt_length:,}. Shorten or remove it, or "
            "use a model with a longer context; truncating it would drop its question."
        )

"""Apply the model's output projection in float32, only at the positions that need logits."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from yeasayer.backends.huggingface.answer_tokens import TokenIds
from yeasayer.backends.huggingface.architecture import find_final_norm
from yeasayer.backends.huggingface.arithmetic import ActivationOverflowError
from yeasayer.backends.huggingface.linears import override_attribute, override_forward
from yeasayer.backends.huggingface.quantization import is_plain_linear
from yeasayer.backends.huggingface.sequence import HIDDEN_STATES, StepInput, StepOutput
from yeasayer.core.outputs import LENS, LOGITS, READOUT
from yeasayer.kernels.mixed_precision import has_float32_output, multiply_to_float32
from yeasayer.kernels.onednn import compute_small_batch_linear

_MAX_UPCAST_ELEMENTS = 1 << 21
# Without chunking, logsumexp and the norm would make several full copies of their inputs.
_CHUNK_COUNT = 8


class LogitsHead:
    """Replaces only the output projection, so the model still soft-caps or scales its logits."""

    def __init__(self, model: PreTrainedModel, input_dtype: torch.dtype) -> None:
        self._input_dtype = input_dtype
        self._module = model.get_output_embeddings()
        if self._module is None:
            raise NotImplementedError("it has no single output projection")
        # An adapted or quantized projection is not its weight, so its own `forward` runs.
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None
        if is_plain_linear(self._module):
            self._weight, bias = self._module.weight.detach(), self._module.bias
            self._bias = None if bias is None else bias.detach().float()
        self._norm = find_final_norm(model)

    @contextmanager
    def restrict_logits(self, logits_indices: Tensor, token_count: int) -> Iterator[list[Tensor]]:
        """Compute logits only at `logits_indices`, which index the batch's `token_count` tokens.

        The model's logits then have shape (1, indices, vocabulary). Yields a list that receives
        the head's input at every token.
        """
        head_inputs: list[Tensor] = []
        weight, original_forward = self._weight, self._module.forward

        def forward(hidden_states: Tensor) -> Tensor:
            if hidden_states.shape[:-1].numel() != token_count or hidden_states.ndim != 3:
                raise NotImplementedError("its output projection does not take one state per token")
            selected_states = hidden_states.flatten(0, 1)[logits_indices]
            head_inputs.append(hidden_states)
            if weight is None:
                logits: Tensor = original_forward(selected_states[None])
                return logits.float()
            selected_states = selected_states.to(weight.device, self._input_dtype)
            with torch.autocast(selected_states.device.type, enabled=False):
                logits = _project_in_float32(weight, selected_states)
            return (logits if self._bias is None else logits.add_(self._bias))[None]

        with ExitStack() as stack:
            stack.enter_context(override_forward(self._module, forward))
            if weight is not None:
                # Some models cast their final hidden state to the dtype of this attribute.
                placeholder = weight.new_zeros((), dtype=self._input_dtype).expand_as(weight)
                stack.enter_context(override_attribute(self._module, "weight", placeholder))
            yield head_inputs

    def compute_outputs(
        self, steps: Sequence[StepInput], logits: Tensor, hidden_states: Tensor | None
    ) -> list[StepOutput]:
        """Return the output of each of `steps`.

        Args:
            logits: Shape (steps, vocabulary).
            hidden_states: Shape (steps that capture states, layers, hidden size).

        Raises:
            ActivationOverflowError: If `logits` are not finite.
        """
        log_normalizer = _compute_logsumexp(logits)

        def gather_logprobs(token_ids: Tensor) -> Tensor:
            values = logits.gather(1, token_ids.clamp(min=0).flatten(1)).view(token_ids.shape)
            return (values - log_normalizer[:, None, None]).masked_fill(token_ids < 0, -torch.inf)

        token_ids = _stack_token_ids([step.node.answer_ids for step in steps]).to(logits.device)
        child_ids = _stack_token_ids([(step.node.child_ids,) for step in steps]).to(logits.device)
        logprobs = gather_logprobs(token_ids)
        captures: dict[str, Tensor] = {}
        if hidden_states is not None:
            rows = [row for row, step in enumerate(steps) if step.capture_states]
            with torch.autocast(logits.device.type, enabled=False):
                captures = self._compute_readouts(
                    hidden_states, token_ids[rows, :2], logprobs[rows, :2]
                )

        if not bool(log_normalizer.isfinite().all()):
            raise ActivationOverflowError
        capture_iterators = {name: iter(tensor.cpu().numpy()) for name, tensor in captures.items()}
        logits_rows = [row for row, step in enumerate(steps) if LOGITS in step.captures]
        captured_logits = iter(logits[logits_rows, None].cpu().numpy())
        greedy_ids = logits.argmax(dim=-1)
        sampled_ids = _sample_tokens(steps, logits, greedy_ids)
        sampled_logprobs = logits.gather(1, sampled_ids[:, None])[:, 0] - log_normalizer
        columns = (
            greedy_ids,
            sampled_ids,
            sampled_logprobs,
            logprobs.logsumexp(dim=-1),
            gather_logprobs(child_ids)[:, 0],
            _compute_complete_logits(steps, logits) - log_normalizer,
        )
        outputs = []
        for step, *values in zip(steps, *map(Tensor.tolist, columns), strict=True):
            *next_token, answer_logprobs, child_logprobs, complete_logprob = values
            greedy_id, sampled_id, sampled_logprob = next_token
            arrays = {}
            if step.capture_states:
                arrays = {name: next(iterator) for name, iterator in capture_iterators.items()}
            # The logit lens and the readout are defined only if this token decides both of two
            # answers.
            if arrays and not step.node.answer_indices == step.node.reachable_indices == (0, 1):
                arrays = {HIDDEN_STATES: arrays[HIDDEN_STATES]}
            if LOGITS in step.captures:
                arrays[LOGITS] = next(captured_logits)
            child_logprobs = child_logprobs[: len(step.node.child_ids)]
            outputs.append(
                StepOutput(
                    greedy_id,
                    sampled_id,
                    sampled_logprob,
                    answer_logprobs[: len(step.node.answer_ids)],
                    child_logprobs,
                    arrays,
                    complete_logprob,
                )
            )
        return outputs

    def _compute_readouts(
        self, hidden_states: Tensor, token_ids: Tensor, logprobs: Tensor
    ) -> dict[str, Tensor]:
        """Return the hidden states and, where they are defined, the readout and the logit lens.

        `token_ids` and `logprobs` have shape (steps, 2 answers, tokens).
        """
        arrays = {HIDDEN_STATES: hidden_states.float()}
        if self._weight is None or self._weight.shape[-1] != hidden_states.shape[-1]:
            return arrays
        embeddings = self._weight[token_ids.clamp(min=0)].float()  # (steps, 2, tokens, hidden size)
        # The gradient of the pooled margin: with one token for each answer, the paper's u.
        answer_vectors = torch.einsum("sat,satd->sad", logprobs.softmax(dim=-1), embeddings)
        arrays[READOUT] = (answer_vectors[:, 0] - answer_vectors[:, 1])[:, None]
        if self._norm is not None:
            # The last layer's hidden state is already normalized.
            inner_chunks = hidden_states[:, :-1].chunk(_CHUNK_COUNT, dim=1)
            normalized_chunks = chain(map(self._norm, inner_chunks), [hidden_states[:, -1:]])
            logit_chunks = [
                torch.einsum("sld,satd->slat", chunk.to(embeddings), embeddings)
                for chunk in normalized_chunks
            ]
            logits = torch.cat(logit_chunks, dim=1)
            if self._bias is not None:
                logits += self._bias[token_ids][:, None]
            answer_logits = logits.masked_fill(token_ids[:, None] < 0, -torch.inf).logsumexp(dim=-1)
            arrays[LENS] = answer_logits[..., :1] - answer_logits[..., 1:]
        return arrays


def _project_in_float32(weight: Tensor, hidden_states: Tensor) -> Tensor:
    """Return float32 logits. Upcasting afterwards is too late: bfloat16 steps by 0.125 above 16."""
    if weight.dtype == torch.float32:
        return compute_small_batch_linear(weight, hidden_states.float())
    if (
        weight.is_cuda
        and hidden_states.dtype == weight.dtype
        and has_float32_output(weight.device, weight.dtype)
    ):
        return multiply_to_float32(weight, hidden_states)
    # Upcast in chunks: with a large vocabulary, a float32 copy of `weight` takes gigabytes.
    logits = hidden_states.new_empty(len(hidden_states), len(weight), dtype=torch.float32)
    hidden_states, chunk_size = hidden_states.float(), _MAX_UPCAST_ELEMENTS // weight.shape[1]
    for weight_chunk, logit_chunk in zip(
        weight.split(chunk_size), logits.split(chunk_size, dim=1), strict=True
    ):
        logit_chunk.copy_(compute_small_batch_linear(weight_chunk.float(), hidden_states))
    return logits


def _sample_tokens(steps: Sequence[StepInput], logits: Tensor, greedy_ids: Tensor) -> Tensor:
    """Sample by inverse CDF from each step's random number, so batching cannot change a sample."""
    rows = [row for row, step in enumerate(steps) if step.sampling is not None]
    if not rows:
        return greedy_ids
    sampling_inputs = logits.new_tensor([steps[row].sampling for row in rows])
    temperatures, uniforms = sampling_inputs.split(1, dim=1)
    cdf = (logits[rows] / temperatures).softmax(dim=-1).cumsum(dim=-1)
    sampled_ids = greedy_ids.clone()
    sampled_ids[rows] = torch.searchsorted(cdf, uniforms * cdf[:, -1:])[:, 0]
    return sampled_ids


def _compute_complete_logits(steps: Sequence[StepInput], logits: Tensor) -> Tensor:
    """Return the logsumexp of the tokens that end each step's complete answer, or else -inf.

    Subtracting the other tokens' probability from 1 would round a small result to zero.
    """
    values = logits.new_full((len(steps),), -torch.inf)
    if rows := [row for row, step in enumerate(steps) if step.node.complete_index is not None]:
        nodes = [steps[row].node for row in rows]
        excluded_ids = [[*chain(node.child_ids, *node.answer_ids)] for node in nodes]
        indices = [index for index, token_ids in enumerate(excluded_ids) for _ in token_ids]
        row_logits = logits[rows]
        row_logits[indices, [*chain(*excluded_ids)]] = -torch.inf
        values[rows] = _compute_logsumexp(row_logits)
    return values


def _compute_logsumexp(logits: Tensor) -> Tensor:
    return torch.cat([part.logsumexp(dim=-1) for part in logits.chunk(_CHUNK_COUNT)])


def _stack_token_ids(rows: Sequence[tuple[TokenIds, ...]]) -> Tensor:
    """Return groups of token ids as (rows, at least 2 groups, tokens), padded with -1."""
    row_indices = {groups: index for index, groups in enumerate(dict.fromkeys(rows))}
    group_count = max(2, *map(len, row_indices))
    max_length = max([1, *(len(ids) for groups in row_indices for ids in groups)])
    padded_ids = np.full((len(row_indices), group_count, max_length), -1, dtype=np.int64)
    for groups, index in row_indices.items():
        for group_index, ids in enumerate(groups):
            padded_ids[index, group_index, : len(ids)] = ids
    return torch.from_numpy(padded_ids[[row_indices[groups] for groups in rows]])

"""All assumptions about model architectures and their config classes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import SiLUActivation

# In these text model types, positions come only from `position_ids`, and tokens interact only in
# softmax attention and in the functions that recurrent_layers.py replaces. Each is tested against
# its unbatched forward pass.
_ATTENTION_MODEL_TYPES = frozenset(
    {
        "cohere", "cohere2", "gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text",
        "gemma4_unified_text", "gpt2", "gpt_neox", "granite", "llama", "ministral3", "mistral",
        "mixtral", "olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen2_5_vl_text", "qwen3",
        "qwen3_moe", "qwen3_vl_moe_text", "qwen3_vl_text", "smollm3", "starcoder2",
    }
)  # fmt: skip
_HYBRID_MODEL_TYPES = frozenset(
    {
        "bamba", "falcon_h1", "granitemoehybrid", "lfm2", "lfm2_moe", "lfm3", "nemotron_h",
        "olmo_hybrid", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next",
    }
)  # fmt: skip
# On text, these pass `position_ids` to a text model, which must be of a supported type itself.
_MULTIMODAL_MODEL_TYPES = frozenset(
    {
        "gemma3", "gemma3n", "gemma4", "gemma4_unified", "lfm2_vl", "llava", "mistral3",
        "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe",
    }
)  # fmt: skip
PREFIX_CACHE_MODEL_TYPES = _ATTENTION_MODEL_TYPES | _HYBRID_MODEL_TYPES | _MULTIMODAL_MODEL_TYPES
_LAYER_TYPES_WITHOUT_ATTENTION = frozenset({"linear_attention", "conv", "mlp", "moe"})
_FEED_FORWARD_NAMES = ("mlp", "feed_forward", "shared_mlp", "block_sparse_moe")
# Falcon-H1 scales the gate of its MLP, and Gemma 3n sparsifies it.
_GATE_MODIFIER_NAMES = ("gate_multiplier", "activation_sparsity")
_FINAL_NORM_NAMES = (
    "norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "embedding_norm",
)  # fmt: skip


def supports_prefix_cache(config: PreTrainedConfig) -> bool:
    """Return True if the model type, and that of its text model, can run in packed batches."""
    return {config.model_type, config.get_text_config().model_type} <= PREFIX_CACHE_MODEL_TYPES


def get_max_model_length(config: PreTrainedConfig) -> int | None:
    """Return the context length in tokens, or None if the model has no limit."""
    text_config = config.get_text_config()
    length = getattr(text_config, "max_position_embeddings", None)
    length = length or getattr(text_config, "max_seq_len", None)
    return length if length and length > 0 else None


def get_longrope_threshold(config: PreTrainedConfig) -> int | None:
    """Return the length above which LongRoPE changes the frequencies of the whole batch."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def has_attention_softcap(config: PreTrainedConfig) -> bool:
    """Return True if attention scores are soft-capped, which torch's fused attention omits."""
    return getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None


def has_bidirectional_attention(config: PreTrainedConfig) -> bool:
    """Return True if text tokens attend to later ones, as in PaliGemma's prompt."""
    return getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")


def get_hidden_state_shape(config: PreTrainedConfig) -> tuple[int, int]:
    """Return (layer count including the embedding, hidden size)."""
    text_config = config.get_text_config()
    layer_count = getattr(text_config, "num_hidden_layers", 0)
    match text_config.model_type:
        case "longcat_flash":  # It counts the two attention sublayers of each layer.
            layer_count = text_config.num_layers
        case "mllama_text_model":  # Without an image, cross-attention layers are skipped.
            layer_count = len(set(range(layer_count)) - set(text_config.cross_attention_layers))
        case "dory":
            layer_count += (text_config.n_recurrent_loops - 1) * text_config.n_recurrent_layers
    return layer_count + 1, getattr(text_config, "hidden_size", 0)


def get_active_stream_index(config: PreTrainedConfig) -> int | None:
    """Return the index of the AltUp stream that Gemma 3n's layers run on, or else None."""
    return getattr(config.get_text_config(), "altup_active_idx", None)


def pool_layer_states(
    hidden_states: Sequence[Tensor],
    head_input: Tensor,
    config: PreTrainedConfig,
    pool: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """Return each layer's (batch, hidden size) state, the last one normalized.

    `pool` removes axis 1, the tokens, from a tensor such as `head_input`.

    Gemma 3n stacks several AltUp streams on a leading axis, and its layers run on the active one.
    Its `hidden_states` end before the streams are merged and normalized into `head_input`.
    """
    if (stream_index := get_active_stream_index(config)) is not None:
        return [*(pool(states[stream_index]) for states in hidden_states[:-1]), pool(head_input)]
    if all(states.ndim == 3 and states.shape == hidden_states[0].shape for states in hidden_states):
        return [pool(states) for states in hidden_states]
    hidden_size = get_hidden_state_shape(config)[1] or head_input.shape[-1]
    return [_fit_hidden_size(pool(states).flatten(1), hidden_size) for states in hidden_states]


def _fit_hidden_size(states: Tensor, hidden_size: int) -> Tensor:
    """Average the parallel residual streams of hyper-connections, or pad a narrower projection."""
    if states.shape[1] > hidden_size:
        return states.reshape(len(states), -1, hidden_size).mean(dim=1)
    return nn.functional.pad(states, (0, hidden_size - states.shape[1]))


def get_head_shape(config: PreTrainedConfig) -> tuple[int, int] | None:
    """Return (attention head count, head size), or None if heads cannot be captured or steered.

    That requires the prefix cache, and attention with its own keys and one shape in every layer.
    """
    text_config = config.get_text_config()
    if not supports_prefix_cache(config) or text_config.is_heterogeneous:
        return None
    shapes = [(heads, size) for heads, _, size in _list_attention_shapes(config)]
    return shapes[0] if len(shapes) == text_config.num_hidden_layers else None


def compute_kv_bytes_per_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """Return the KV cache size of one token in all layers, if `supports_prefix_cache`."""
    shapes = _list_attention_shapes(config)
    return 2 * dtype.itemsize * sum(kv_heads * size for _, kv_heads, size in shapes)


def _list_attention_shapes(config: PreTrainedConfig) -> list[tuple[int, int, int]]:
    """Return (head count, KV head count, head size) for each layer that computes keys."""
    text_config, shapes = config.get_text_config(), []
    layer_types = getattr(text_config, "layer_types", None)
    shared_layer_count = getattr(text_config, "num_kv_shared_layers", 0)
    for index in range(text_config.num_hidden_layers - shared_layer_count):
        if not layer_types or layer_types[index] not in _LAYER_TYPES_WITHOUT_ATTENTION:
            layer: Any = text_config.per_layer_config[index]
            head_count = layer.num_attention_heads
            kv_head_count = getattr(layer, "num_key_value_heads", None) or head_count
            head_size = getattr(layer, "head_dim", None) or layer.hidden_size // head_count
            shapes.append((head_count, kv_head_count, head_size))
    return shapes


def get_decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    """Return the decoder layers of the text model, if `supports_prefix_cache`."""
    children = model.get_decoder().children()
    return next(child for child in children if isinstance(child, nn.ModuleList))


def is_kv_shared_layer(layer: nn.Module) -> bool:
    """Return True if `layer`, or its attention, reuses the keys and values of an earlier layer."""
    return getattr(getattr(layer, "self_attn", layer), "is_kv_shared_layer", False)


def find_kv_source(attention: nn.Module, candidates: Iterable[nn.Module]) -> nn.Module:
    """Return the attention module among `candidates` whose keys and values `attention` reuses."""
    return next(
        candidate
        for candidate in candidates
        if candidate.store_full_length_kv and candidate.layer_type == attention.layer_type
    )


def find_feed_forward_modules(layer: nn.Module) -> list[nn.Module]:
    """Return the MLPs and mixtures of experts that follow the token mixing of a decoder `layer`."""
    return [child for name, child in layer.named_children() if name in _FEED_FORWARD_NAMES]


def find_recurrent_mixers(model: PreTrainedModel) -> dict[Any, nn.Conv1d]:
    """Return the recurrent modules of a supported hybrid, each with its causal convolution."""
    if model.config.get_text_config().model_type not in _HYBRID_MODEL_TYPES:
        return {}
    return {
        mixer: child
        for layer in get_decoder_layers(model)
        for mixer in layer.children()
        for child in mixer.children()
        if isinstance(child, nn.Conv1d)
    }


def compute_recurrent_state_bytes(model: PreTrainedModel) -> int:
    """Return the float32 size of one sequence's convolution and recurrent states in all layers."""
    element_count = 0
    for mixer, convolution in find_recurrent_mixers(model).items():
        element_count += convolution.in_channels * (convolution.kernel_size[0] - 1)
        if hasattr(mixer, "head_k_dim"):
            element_count += mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim
        elif hasattr(mixer, "ssm_state_size"):
            element_count += mixer.num_heads * mixer.ssm_state_size * mixer.head_dim
    return element_count * torch.float32.itemsize


def find_gated_mlps(model: nn.Module) -> list[Any]:
    """Return the modules that compute `down(silu(gate(x)) * up(x))` with no biases.

    The test is valid only if `supports_prefix_cache`.
    """
    return [
        module
        for module in model.modules()
        if isinstance(getattr(module, "act_fn", None), SiLUActivation)
        and isinstance(gate := getattr(module, "gate_proj", None), nn.Linear)
        and gate.bias is None
        and not any(hasattr(module, name) for name in _GATE_MODIFIER_NAMES)
    ]


def find_final_norm(model: PreTrainedModel) -> nn.Module | None:
    children = dict(model.get_decoder().named_children()) | dict(model.base_model.named_children())
    return next((children[name] for name in _FINAL_NORM_NAMES if name in children), None)

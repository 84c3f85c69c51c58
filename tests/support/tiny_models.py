"""Tiny random-weight models and tokenizers that need no download."""

from dataclasses import fields
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
THINKING_TEMPLATE = CHAT_TEMPLATE + (
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
# Like SmolLM2's, this vocabulary has one token for "Yes", "No" and "NO", and splits "YES".
_CORPUS = [
    "Is this statement true? Answer with exactly one word: or. The capital of is the city in",
    "Yes\nNo\nNO\nyes\nno\nsafe\nuser\nassistant\nsystem Yes No NO yes no safe",
] * 4
# Each model type gets only those of these fields that its config class defines.
_DEFAULT_FIELDS = {
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    # With large weights every token affects the output, so a wrong mask fails the tests.
    "initializer_range": 0.25,
}
_SLIDING_WINDOW = {
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 8}
_GEMMA4_LAYERS = {
    "num_hidden_layers": 4,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "per_layer_config": {1: {"head_dim": 16}, 3: {"head_dim": 16}},
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHORT_CONVOLUTION = {"layer_types": ["conv", "full_attention", "conv"]}
_LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA_NET = {
    **_LINEAR_ATTENTION,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_DELTA_NET_WITH_EXPERTS = {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 16}
_MAMBA2 = {
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_n_groups": 2,
    "mamba_d_state": 6,
    "mamba_chunk_size": 8,
}
_MULTIMODAL_ROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
}
# The model types of each multimodal model's text config and vision config.
_SUB_CONFIG_TYPES = {
    "gemma3": ("gemma3_text", "siglip_vision_model"),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "lfm2_vl": ("lfm2", "siglip2_vision_model"),
    "llava": ("llama", "clip_vision_model"),
    "mistral3": ("ministral3", "pixtral"),
    "qwen2_5_vl": ("qwen2_5_vl_text", "qwen2_5_vl_vision"),
    "qwen3_5": ("qwen3_5_text", "qwen3_5_vision"),
    "qwen3_5_moe": ("qwen3_5_moe_text", "qwen3_5_moe_vision"),
    "qwen3_vl": ("qwen3_vl_text", "qwen3_vl_vision"),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", "qwen3_vl_moe_vision"),
}
_VISION_OVERRIDES = {
    "image_size": 8,
    "patch_size": 4,
    "depth": 1,
    "num_heads": 4,
    "out_hidden_size": 32,
    "deepstack_visual_indexes": [],
}
# Text models that have no language modeling class of their own.
TEXT_TOWER_OVERRIDES = {
    "qwen2_5_vl_text": {**_MULTIMODAL_ROPE, **_SLIDING_WINDOW, "use_sliding_window": True},
    "qwen3_vl_text": _MULTIMODAL_ROPE,
    "qwen3_vl_moe_text": {**_MULTIMODAL_ROPE, **_EXPERTS},
}
MODEL_TYPE_OVERRIDES = {
    "llama": {},
    "qwen2": {**_SLIDING_WINDOW, "use_sliding_window": True},
    "qwen3": {},
    "qwen3_moe": _EXPERTS,
    "phi": {},
    "phi3": {"sliding_window": 20},
    "gemma": {},
    "gemma2": {**_SLIDING_WINDOW, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _SLIDING_WINDOW,
    "mistral": {"sliding_window": 5},
    "mixtral": {"sliding_window": 9, "num_local_experts": 4},
    "cohere": {},
    "cohere2": _SLIDING_WINDOW,
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 2.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "olmo2": {},
    "olmo3": _SLIDING_WINDOW,
    "smollm3": {**_SLIDING_WINDOW, "use_sliding_window": True, "no_rope_layer_interval": 2},
    "starcoder2": {"sliding_window": 6},
    "ministral3": {
        "sliding_window": 9,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 64.0,
            "original_max_position_embeddings": 8,
            "llama_4_scaling_beta": 0.5,
        },
    },
    "lfm2": {**_SHORT_CONVOLUTION, "conv_bias": True},
    "lfm2_moe": {**_SHORT_CONVOLUTION, **_EXPERTS, "num_dense_layers": 1},
    "lfm3": {"layer_types": ["conv", "sliding_attention", "full_attention"], "sliding_window": 7},
    "qwen3_5_text": _DELTA_NET,
    # With all experts active, float16 rounding cannot change the routing.
    "qwen3_5_moe_text": {**_DELTA_NET_WITH_EXPERTS, "num_experts_per_tok": 4},
    "qwen3_next": _DELTA_NET_WITH_EXPERTS,
    "olmo_hybrid": _DELTA_NET,
    "bamba": {**_MAMBA2, "attn_layer_indices": [1]},
    "falcon_h1": {**_MAMBA2, "mamba_d_ssm": 64, "mlp_multipliers": [0.5, 2.0]},
    "granitemoehybrid": {
        **_MAMBA2,
        **_LINEAR_ATTENTION,
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 6,
        "chunk_size": 8,
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
    **{model_type: {} for model_type in _SUB_CONFIG_TYPES},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n_text": {
        **_SLIDING_WINDOW,
        **_PER_LAYER_INPUTS,
        "num_kv_shared_layers": 1,
        "laurel_rank": 4,
    },
    "gemma4_text": {**_GEMMA4_LAYERS, **_PER_LAYER_INPUTS},
    "gemma4_unified_text": {**_GEMMA4_LAYERS, "attention_k_eq_v": True},
    "mamba": {},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 16, "chunk_size": 8},
    "bloom": {},
    "mpt": {"max_seq_len": 512},
}
# Each of these shares its mechanisms with a model type that the default tests cover.
_SLOW_MODEL_TYPES = {
    "bamba", "gemma4_text", "gemma4_unified", "gemma4_unified_text", "granitemoehybrid",
    "lfm2_moe", "lfm2_vl", "lfm3", "llava", "ministral3", "olmo_hybrid", "qwen2_5_vl", "qwen3_5",
    "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next", "qwen3_vl", "qwen3_vl_moe", "mistral3",
}  # fmt: skip
FAST_MODEL_TYPES = MODEL_TYPE_OVERRIDES.keys() - _SLOW_MODEL_TYPES


def list_model_type_params(fast_types, model_types=MODEL_TYPE_OVERRIDES):
    """Return a pytest parameter for each of `model_types`, marked slow unless in `fast_types`."""
    return [
        pytest.param(name, marks=() if name in fast_types else pytest.mark.slow)
        for name in MODEL_TYPE_OVERRIDES
        if name in model_types
    ]


@cache
def _train_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|begin|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_CORPUS, trainer)
    backend.post_processor = processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", 0)]
    )
    backend.add_tokens(["<think>", "</think>"])
    return backend.to_str()


def make_tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_train_tokenizer()),
        bos_token="<|begin|>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        extra_special_tokens=["<|start|>"],
        chat_template=chat_template,
    )


def make_tiny_config(model_type, **overrides):
    """Return a config with no attribute that the config of a real checkpoint would lack."""
    config_class = CONFIG_MAPPING[model_type]
    field_names = {field.name for field in fields(config_class)} | set(config_class.attribute_map)
    field_names.add("per_layer_config")
    sub_types = _SUB_CONFIG_TYPES.get(model_type, ())
    sub_configs = {
        name: make_tiny_config(sub_type, **overrides)
        for name, sub_type in zip(("text_config", "vision_config"), sub_types, strict=False)
    }
    all_overrides = MODEL_TYPE_OVERRIDES | TEXT_TOWER_OVERRIDES
    overrides = all_overrides.get(model_type, _VISION_OVERRIDES) | overrides
    if model_type in MODEL_TYPE_OVERRIDES and not sub_configs:
        assert overrides.keys() <= field_names, overrides.keys() - field_names
    values = {
        "vocab_size": len(make_tiny_tokenizer()),
        **_DEFAULT_FIELDS,
        **sub_configs,
        **overrides,
    }
    return config_class(**{name: value for name, value in values.items() if name in field_names})


def make_tiny_model(model_type="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    config = make_tiny_config(model_type, **overrides)
    is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    head = model.get_output_embeddings()
    if getattr(head, "bias", None) is not None:
        torch.nn.init.normal_(head.bias)
    return model


def make_answering_model(seed=0, words=("Yes", "No"), **overrides):
    """Return a model with a large logit bias for `words`, as a tuned model has for its answers."""
    model = make_tiny_model("phi", seed, initializer_range=0.1, **overrides)
    with torch.no_grad():
        for word in words:
            [token_id] = make_tiny_tokenizer().encode(word, add_special_tokens=False)
            model.lm_head.bias[token_id] = 12.0
    return model


def save_tiny_model(directory, model, tokenizer=None):
    model.save_pretrained(directory)
    (tokenizer or make_tiny_tokenizer()).save_pretrained(directory)
    return str(directory)

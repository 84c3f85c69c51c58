"""Shrink the default config of any model type to a tiny model with random weights."""

from dataclasses import fields

import torch
from support.tiny_models import MODEL_TYPE_OVERRIDES, make_tiny_config
from transformers import CONFIG_MAPPING, PreTrainedConfig

MAX_PARAMETER_COUNT = 20_000_000
VOCABULARY_SIZE = 512
_FIELD_NAMES_BY_VALUE = {
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts depth "
    "linear_num_key_heads num_experts_per_token num_shared_experts",
    4: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_blocks "
    "num_attention_heads num_heads n_head n_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "index_num_heads linear_num_heads index_n_heads zero_expert_num",
    8: "mamba_n_heads mamba_num_heads qk_rope_head_dim qk_nope_head_dim rotary_dim chunk_size "
    "mamba_chunk_size hidden_size_per_layer_input laurel_rank",
    16: "head_dim v_head_dim kv_channels kv_lora_rank q_lora_rank linear_key_head_dim state_size "
    "linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size mamba_d_head "
    "mamba_head_dim index_head_dim global_head_dim",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim lru_width "
    "text_hidden_size word_embed_proj_dim out_hidden_size projection_dim "
    "attention_hidden_size mamba_d_ssm",
    96: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim n_inner d_ff "
    "dff d_inner moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp expert_ffn_hidden_size moe_shared_expert_intermediate_size mlp_dim "
    "dense_intermediate_size projector_hidden_size",
    VOCABULARY_SIZE: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions "
    "unpadded_vocab_size",
    0.1: "initializer_range init_std",
}
_SIZES = {name: value for value, names in _FIELD_NAMES_BY_VALUE.items() for name in names.split()}
_SPECIAL_IDS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
_LAYER_COUNT_NAMES = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
# Tried in order. None keeps a field's default, for a type that derives other fields from it.
_VARIANTS = (
    {},
    # Fields whose defaults do not fit four layers, or are None and must be set.
    {
        "attn_layer_indices": [1],
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "n_shared_experts": 1,
        "vocabulary_map": {"<image>": 511},
        "is_decoder": True,
        "sliding_window": 8,
    },
    {"layer_types": ["conv", "full_attention"] * 2},
    {"num_experts_per_tok": 1, "num_key_value_heads": 4},
    {"head_dim": 64, "hidden_size": 128, "num_attention_heads": 2, "out_hidden_size": 128},
    {"num_key_value_heads": 4, "num_kv_heads": 4, "mamba_d_ssm": 128},
    {"head_dim": None, "rotary_dim": None},
    {"num_key_value_heads": 4, "head_dim": 8},
    {"head_dim": 128, "hidden_size": 256, "num_attention_heads": 2, "out_hidden_size": 256},
    dict.fromkeys(_LAYER_COUNT_NAMES),
    dict.fromkeys(_LAYER_COUNT_NAMES) | {"num_key_value_heads": 4, "head_dim": None},
    {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2, "n_shared_experts": 1},
    {"num_hidden_layers": 12, "sliding_window": 8},
    {"qk_nope_head_dim": 16, "num_key_value_heads": 4, "index_num_heads": 2},
)


def shrink_config(default, sizes):
    """Return a config like `default`, with those of `sizes` that its class declares as fields."""
    values = {}
    for field in fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, PreTrainedConfig):
            values[name] = shrink_config(value, sizes)
        elif name in _SPECIAL_IDS and value is not None:
            values[name] = _SPECIAL_IDS[name]
        elif (
            sizes.get(name) is not None
            and not isinstance(value, tuple | dict | str)
            and not (isinstance(value, list) and isinstance(sizes[name], int))
        ):
            values[name] = sizes[name]
    return type(default)(**values)


def make_shrunk_model(model_type, auto_class):
    """Return a tiny model, or None, and the errors if transformers itself runs none on text."""
    errors, model = [], None
    for variant in (None,) * (model_type in MODEL_TYPE_OVERRIDES) + _VARIANTS:
        try:
            config = (
                make_tiny_config(model_type)
                if variant is None
                else shrink_config(CONFIG_MAPPING[model_type](), _SIZES | variant)
            )
            with torch.device("meta"):
                parameter_count = auto_class.from_config(config).num_parameters()
            if parameter_count > MAX_PARAMETER_COUNT:
                raise ValueError(f"{parameter_count:,} parameters")
            torch.manual_seed(0)
            model = auto_class.from_config(config, attn_implementation="eager").float().eval()
            with torch.no_grad():
                assert model(input_ids=torch.arange(5, 12)[None]).logits.isfinite().all()
        except Exception as error:
            errors.append(repr(error))
            if "positional argument" in errors[-1]:  # No other size can supply an image.
                break
        else:
            return model, []
    return model, errors

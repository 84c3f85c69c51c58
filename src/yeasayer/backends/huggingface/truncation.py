"""Load and run only a model's first layers, for a request that needs one hidden state."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import cast

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from yeasayer.backends.huggingface.architecture import (
    find_final_norm,
    get_active_stream_index,
    get_decoder_layers,
    supports_prefix_cache,
)
from yeasayer.backends.huggingface.sequence import (
    HIDDEN_STATES,
    DecodeSteps,
    StepInput,
    TokenizedRequest,
)
from yeasayer.core.outputs import LAST_INPUT, RequestOutput


def can_truncate(config: PreTrainedConfig) -> bool:
    """Return True if only a final norm follows the layers. Gemma 3n also merges its streams."""
    return supports_prefix_cache(config) and get_active_stream_index(config) is None


@contextmanager
def skip_later_layers(config: PreTrainedConfig, layer_count: int) -> Iterator[None]:
    """Make `from_pretrained` read only `layer_count` layers, and no separate output projection.

    Lowering `num_hidden_layers` instead would change the other layers of some models, such as
    Gemma 4's per-layer embeddings. The result must be passed to `truncate_model`.
    """
    text_config, thread_id = config.get_text_config(), get_ident()
    skipped_patterns: set[str] = set()

    def replace_submodule(parent: nn.Module, name: str, child: nn.Module) -> nn.Module | None:
        if get_ident() != thread_id or not isinstance(parent, PreTrainedModel):
            return None
        replacement: nn.Module | None = None
        if parent.config.model_type == text_config.model_type and isinstance(child, nn.ModuleList):
            replacement = child[:layer_count]
        elif name == "lm_head" and not parent.config.tie_word_embeddings:
            replacement = nn.Identity()
        if replacement is not None:
            skipped_patterns.add(rf"(^|\.){name}\.")
        # Otherwise transformers warns about every tensor that it skips.
        ignored_patterns = parent._keys_to_ignore_on_load_unexpected or ()
        parent._keys_to_ignore_on_load_unexpected = {*ignored_patterns, *skipped_patterns}
        return replacement

    # torch's annotation omits the replacement that its documentation lets a hook return.
    with register_module_module_registration_hook(replace_submodule):  # type: ignore[arg-type]
        yield


def truncate_model(model: PreTrainedModel, layer_count: int) -> PreTrainedModel:
    """Return a view of `model` whose last hidden state is the input of layer `layer_count`.

    Its logits are that state, so the checks for overflow and of static batches still apply. It
    shares the config, the embedding and the layers with `model`. If a module that holds them has a
    patched `forward`, which is bound to it, this returns `model`.
    """
    layers = get_decoder_layers(model)
    replacements = {
        layers: layers[:layer_count],
        find_final_norm(model): nn.Identity(),
        model.get_output_embeddings(): nn.Identity(),
    }
    parents = [
        module
        for module in model.modules()
        if module not in replacements and not replacements.keys().isdisjoint(module.modules())
    ]
    if any("forward" in vars(parent) for parent in parents):
        return model
    for parent in reversed(parents):
        if isinstance(parent, PreTrainedModel) and layers in parent.children():
            # Otherwise the view and `model` each hook the shared layers, and record them twice.
            maybe_install_capturing_hooks(parent)
        replacements[parent] = view = copy.copy(parent)
        view._modules = {
            name: replacements.get(child, child) for name, child in parent.named_children()
        }
    return cast(PreTrainedModel, replacements[model])


def generate_exit_steps(tokenized: TokenizedRequest) -> DecodeSteps:
    """Yield the only step of a request with `exit_layer`, and return that layer's states."""
    request = tokenized.request
    assert request.exit_layer is not None
    output = yield StepInput(tokenized.prefill_ids, capture_states=True, captures=request.captures)
    arrays = {name: output.arrays[name] for name in request.captures}
    arrays[LAST_INPUT] = output.arrays[HIDDEN_STATES]
    return RequestOutput(
        arrays={name: states[[request.exit_layer]] for name, states in arrays.items()}
    )

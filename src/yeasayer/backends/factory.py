"""Create the backend for a model. Only local weights import torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from yeasayer.backends.template_options import TemplateOptions, load_template_options
from yeasayer.core.configs import CLUSTER_FIELDS, SERVER_FIELDS, WEIGHT_FIELDS, ModelConfig
from yeasayer.core.errors import InputError
from yeasayer.core.garbage_collection import pause_garbage_collection
from yeasayer.core.memo import Memo
from yeasayer.core.options import check_options_unset
from yeasayer.core.outputs import Backend

ModelSource = str | Path | tuple[Any, Any]

_SHARED_CHECKPOINTS: ContextVar[dict[object, Any]] = ContextVar("shared_checkpoints")


@contextmanager
def share_checkpoints() -> Iterator[None]:
    """Give the backends created in this block one checkpoint for each model, device and dtype.

    The caller must not run those backends concurrently, or change their precision.
    """
    with _SHARED_CHECKPOINTS.set({}):
        yield


def create_backend(
    model: ModelSource, config: ModelConfig = ModelConfig(), memo: Memo | None = None
) -> Backend:
    """Create the backend that `config` selects.

    Args:
        model: A hub name, a directory, a name on a server, or a loaded (model, tokenizer) pair.
        memo: With one, local weights import torch only for a call that it does not hold.
    """
    server_options = config.get_options(*SERVER_FIELDS)
    weight_options = config.get_options(*WEIGHT_FIELDS)
    cluster_options = config.get_options(*CLUSTER_FIELDS)
    template = load_template_options(config)
    if config.server is not None:
        from yeasayer.backends.openai_api import OpenAIBackend

        check_options_unset(
            weight_options | cluster_options, "with --server, which loads the model itself"
        )
        if not isinstance(model, str):
            raise InputError(
                "With --server, the model must be its name on that server, as a string; got "
                f"{type(model).__name__}."
            )
        return OpenAIBackend(model, format=config.format, template=template, **server_options)

    check_options_unset(server_options, "without --server")
    if config.ray is None:
        check_options_unset(cluster_options, "without --ray")
    # Remote code may come from other repositories, which the memo's keys do not cover.
    if memo is None or not isinstance(model, str | Path) or config.trust_remote_code:
        return _create_local_backend(model, config, template)

    from yeasayer.backends.memoized import memoize_backend

    return memoize_backend(
        lambda revision: _create_local_backend(model, config.replace(revision=revision), template),
        str(model),
        config.revision,
        [dict(config), template.get_metadata()],
        memo,
    )


def create_entailment_backend(name: str, device: str | None, memo: Memo | None) -> Backend:
    """Create the backend of an entailment model. `memo` is as for `create_backend`."""
    from yeasayer.backends.memoized import memoize_backend

    def load_backend(revision: str | None) -> Backend:
        from yeasayer.backends.huggingface.entailment import EntailmentBackend

        return EntailmentBackend(name, revision, device=device)

    if memo is None:
        return load_backend(None)
    return memoize_backend(load_backend, name, None, ["entailment", device], memo)


def _create_local_backend(
    model: ModelSource, config: ModelConfig, template: TemplateOptions
) -> Backend:
    with pause_garbage_collection():
        from yeasayer.backends.huggingface.backend import HuggingFaceBackend
        from yeasayer.backends.huggingface.checkpoint import Checkpoint, LoadedCheckpoint
        from yeasayer.backends.huggingface.classifier import HuggingFaceClassifier

    weight_options = config.get_options(*WEIGHT_FIELDS)
    if config.ray is not None:
        if not isinstance(model, str | Path):
            raise InputError(
                "With --ray, each worker loads the model, so it must be a name or a directory; got "
                f"{type(model).__name__}. Save a loaded model with save_pretrained."
            )
        from yeasayer.backends.ray_cluster.backend import RayBackend

        cluster_options = config.get_options(*CLUSTER_FIELDS)
        return RayBackend(
            str(model), format=config.format, template=template, **weight_options, **cluster_options
        )
    if isinstance(model, str | Path):
        checkpoint = Checkpoint(str(model), **weight_options)
        key = checkpoint.name, checkpoint.revision, checkpoint.device, checkpoint.precision
        checkpoints = _SHARED_CHECKPOINTS.get({})
        is_shared = key in checkpoints
        checkpoint = checkpoints.setdefault(key, checkpoint)
        checkpoint.is_shared = is_shared
    elif isinstance(model, tuple) and len(model) == 2:
        check_options_unset(weight_options, "with a model that is loaded already")
        checkpoint = LoadedCheckpoint(*model)
    else:
        raise InputError(
            "The model must be a name, a directory, or a (model, tokenizer) pair; got "
            f"{type(model).__name__}."
        )
    backend_class = HuggingFaceClassifier if checkpoint.is_classifier else HuggingFaceBackend
    return backend_class(checkpoint, format=config.format, template=template)

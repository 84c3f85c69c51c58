"""Resolve a Hub name or a directory to the files of a model, without importing transformers."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import shorten
from traceback import walk_tb
from typing import NamedTuple

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    HfHubHTTPError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from yeasayer.backends.huggingface.digest_cache import get_file_digest, get_file_version
from yeasayer.core.errors import InputError, ResourceError, format_download_failure

ADAPTER_CONFIG_NAME = "adapter_config.json"
_MODEL_FILE_SUFFIXES = {".safetensors", ".json", ".jinja", ".model", ".txt", ".py"}
_ADAPTER_REVISION = re.compile(r"((?:files:)?[0-9a-f]{40,64})\+([0-9a-f]{40,64})")
_MAX_CAUSE_LENGTH = 400
_DOWNLOAD_MODULES = (
    "httpx2",
    "huggingface_hub.file_download",
    "huggingface_hub.hf_api",
    "huggingface_hub._snapshot_download",
)
# The Hub rejected the name or the token, so a retry would fail too. This includes gated models.
_NOT_FOUND_ERRORS = (RepositoryNotFoundError, RevisionNotFoundError, RemoteEntryNotFoundError)


class ModelLocation(NamedTuple):
    """`revision` identifies the model: its Hub `commit`, or a digest of its directory's files.

    An adapter has a `base`, whose commit or digest follows a `+` in the adapter's `revision`.
    """

    name: str
    revision: str
    commit: str | None
    directory: Path
    base: ModelLocation | None = None


def resolve_model_location(name: str, revision: str | None = None) -> ModelLocation:
    """Resolve `name`, a Hub name or a directory, to an immutable revision."""
    base_revision = None
    if match := _ADAPTER_REVISION.fullmatch(revision or ""):
        revision, base_revision = match.groups()
    location, adapter_path = _resolve_files(name, revision)
    if adapter_path is None:
        return location
    match settings := json.loads(adapter_path.read_bytes()):
        case {"base_model_name_or_path": str(base_name)} if base_name:
            base_revision = base_revision or settings.get("revision")
        case _:
            raise ValueError(f"its {ADAPTER_CONFIG_NAME} has no base_model_name_or_path")
    with convert_load_errors(base_name, f"the base model {base_name!r} of the adapter {name!r}"):
        base, nested_adapter_path = _resolve_files(base_name, base_revision)
        if nested_adapter_path is not None:
            raise ValueError("it is an adapter itself")
    base_digest = base.revision.removeprefix("files:")
    return location._replace(revision=f"{location.revision}+{base_digest}", base=base)


def _resolve_files(name: str, revision: str | None) -> tuple[ModelLocation, Path | None]:
    """Return the location of the files of `name`, and the path of its adapter config, if any."""
    directory = Path(name).expanduser()
    if not directory.is_dir():
        return _resolve_hub_files(name, revision)
    is_adapter = (directory / ADAPTER_CONFIG_NAME).exists()
    if is_adapter and any(directory.glob("model*.safetensors")):
        raise ValueError(
            "the directory has both an adapter and full weights, which may already include it; "
            "keep them in separate directories"
        )
    if not is_adapter and not (directory / "config.json").exists():
        raise ValueError("the directory has no config.json")
    digest = hashlib.sha256()
    for path in list_model_files(directory):
        digest.update(path.name.encode() + bytes.fromhex(get_file_digest(path)))
    directory = directory.resolve()
    location = ModelLocation(str(directory), f"files:{digest.hexdigest()}", None, directory)
    return location, directory / ADAPTER_CONFIG_NAME if is_adapter else None


def _resolve_hub_files(name: str, revision: str | None) -> tuple[ModelLocation, Path | None]:
    # All files then load from this commit, even if the branch moves in the meantime.
    try:
        directory = _download_file(name, "config.json", revision).parent
    except Exception as error:
        # An adapter needs no config.json. After any other failure, only the cache can help.
        is_absent = isinstance(error, RemoteEntryNotFoundError)
        if (adapter_path := _find_adapter_config(name, revision, can_download=is_absent)) is None:
            raise
        directory = adapter_path.parent
    else:
        adapter_path = _find_adapter_config(name, directory.name, can_download=True)
    return ModelLocation(name, directory.name, directory.name, directory), adapter_path


def _download_file(name: str, filename: str, revision: str | None) -> Path:
    """Return the path of the file in the Hub cache, and use a cached one if the request fails."""
    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except Exception:  # The HTTP stack has no other base.
        if isinstance(path := try_to_load_from_cache(name, filename, revision=revision), str):
            return Path(path)
        raise


def _find_adapter_config(name: str, revision: str | None, *, can_download: bool) -> Path | None:
    with suppress(ValueError):  # `name` may not be a valid repository id.
        # The result is neither a path nor None if the cache records that the file is absent.
        path = try_to_load_from_cache(name, ADAPTER_CONFIG_NAME, revision=revision)
        if not can_download or not (path is None or isinstance(path, str)):
            return Path(path) if isinstance(path, str) else None
        with suppress(EntryNotFoundError, HfHubHTTPError):
            return _download_file(name, ADAPTER_CONFIG_NAME, revision)
    return None


def describe_model_files(location: ModelLocation) -> list[object]:
    """Return JSON values that change with any file of the model, even one in the Hub cache."""
    directory = location.directory
    paths = [*directory.iterdir(), *directory.glob("additional_chat_templates/*")]
    # The revision covers the weights, which are downloaded only when they first run.
    versions = {
        path.name: get_file_version(path)
        for path in sorted(paths)
        if "safetensors" not in path.name and path.is_file()
    }
    base_files = location.base and describe_model_files(location.base)
    return [location.name, location.revision, versions, base_files]


def list_model_files(directory: Path) -> list[Path]:
    paths = sorted(directory.iterdir())
    return [path for path in paths if path.suffix in _MODEL_FILE_SUFFIXES and path.is_file()]


@contextmanager
def catch_load_errors(name: str) -> Iterator[None]:
    """Apply `convert_load_errors` to code that uses torch or transformers.

    Also disables transformers' progress bars, which would corrupt the run's progress display.
    """
    from transformers.utils.logging import set_tqdm_hook

    from yeasayer.backends.huggingface.memory import is_out_of_memory

    previous_hook = set_tqdm_hook(
        lambda make_bar, args, kwargs: make_bar(*args, **kwargs | {"disable": True})
    )
    with convert_load_errors(name):
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise ResourceError(
                f"The model {name!r} does not fit in the device's free memory. Free some memory, "
                "or use more GPUs or --device cpu."
            ) from error
        finally:
            set_tqdm_hook(previous_hook)


@contextmanager
def convert_load_errors(name: str, description: str | None = None) -> Iterator[None]:
    """Convert a failure to load the model `name` to `InputError`, or `ResourceError` if transient.

    `description` replaces "the model `name`" in messages.
    """
    description = description or f"the model {name!r}"
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The HTTP stack, tokenizers and safetensors have no other base.
        causes = list(_walk_causes(error))
        if any(map(_is_raised_in_download, causes)):
            is_permanent = any(isinstance(cause, _NOT_FOUND_ERRORS) for cause in causes)
            error_class = InputError if is_permanent else ResourceError
            raise error_class(format_download_failure(description, error)) from error
        if isinstance(error, ImportError):
            # transformers names the package and its install command, often on a later line.
            raise InputError(
                f"Cannot load {description} because a package is missing: "
                f"{shorten(str(error), _MAX_CAUSE_LENGTH)}"
            ) from error
        reason = describe_cause(error)
        if "custom code" in reason:
            reason = "it needs code from its repository, which only --trust-remote-code runs"
        raise InputError(
            f"Cannot load {description}: {reason}. Pass a Hugging Face name (owner/model), or "
            "a directory with config.json, a tokenizer and safetensors weights."
        ) from error


def describe_cause(error: BaseException) -> str:
    """Return the first line of a library's `error`, to quote in a message."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_raised_in_download(error: BaseException) -> bool:
    """Return True if `error` was raised during a request to the Hub.

    Its class is not sufficient: a transport can raise OverflowError or RuntimeError.
    """
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(module.startswith(_DOWNLOAD_MODULES) for module in modules)

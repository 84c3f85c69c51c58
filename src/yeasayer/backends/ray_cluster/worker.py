"""The actor that holds one copy of the model, and the driver's calls that initialize it.

torch is imported only inside methods, after Ray has set the worker's thread count and GPUs.
"""

import hashlib
import shutil
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import resources
from importlib.metadata import version
from pathlib import Path
from typing import Any

from yeasayer.backends.template_options import TemplateOptions
from yeasayer.core.errors import InputError, ResourceError
from yeasayer.core.outputs import PreparedRequest, RequestOutput
from yeasayer.core.request import Request

# A worker computes one reply at a time, so these limits bound the work that its death can lose.
_MAX_REPLY_SECONDS = 1.0
_MAX_REPLY_BYTES = 16 << 20
_FILE_CHUNK_BYTES = 32 << 20
_SOURCE_PATTERNS = ("core/*.py", "kernels/*.py", "backends/**/*.py")


@dataclass(frozen=True)
class ModelSpec:
    """The model settings that the driver's cache keys assume. Workers resolve none of them."""

    name: str
    revision: str
    is_directory: bool
    dtype: str | None
    precision: str
    format: str
    trust_remote_code: bool
    template: TemplateOptions = field(default_factory=TemplateOptions, hash=False)


def get_code_version() -> str:
    """Return the version plus a digest of the inference code, which distinguishes checkouts."""
    root, digest = Path(str(resources.files("yeasayer"))), hashlib.sha256()
    for pattern in _SOURCE_PATTERNS:
        if not (paths := sorted(root.glob(pattern))):
            raise FileNotFoundError(f"No source file matches {pattern!r} in {str(root)!r}.")
        for path in paths:
            digest.update(path.read_text(encoding="utf-8").encode())
    return f"{version('yeasayer')}+{digest.hexdigest()[:8]}"


class Worker:
    def __init__(self) -> None:
        self._batches: Iterator[list[tuple[PreparedRequest, RequestOutput]]] = iter(())

    def get_version(self) -> str:
        return get_code_version()

    def find_model_directory(self, model: ModelSpec) -> str | None:
        """Return a directory on this node whose files have the digest `model.revision`."""
        from yeasayer.backends.huggingface.model_files import resolve_model_location

        for directory in (Path(model.name), _get_cache_directory(model)):
            with suppress(OSError, ValueError):
                if (
                    directory.is_dir()
                    and resolve_model_location(str(directory)).revision == model.revision
                ):
                    return str(directory)
        return None

    def write_file_chunk(
        self, model: ModelSpec, filename: str, file_size: int, offset: int, chunk: bytes
    ) -> str:
        """Write part of a model file to the cache directory, and return that directory.

        The write is in place, so that the workers of one node can receive a file concurrently.
        """
        path = _get_cache_directory(model) / filename
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch()
            with path.open("r+b") as file:
                file.truncate(file_size)
                file.seek(offset)
                file.write(chunk)
        except OSError as error:
            raise ResourceError(
                f"Cannot write the model to {str(path.parent)!r}: {error.strerror}. Free disk "
                "space there, or set HF_HOME to another directory before `ray start`."
            ) from error
        return str(path.parent)

    def load_model(self, model: ModelSpec, name_or_path: str, device: str) -> None:
        from yeasayer.backends.huggingface.backend import HuggingFaceBackend
        from yeasayer.backends.huggingface.checkpoint import Checkpoint

        checkpoint = Checkpoint(
            name_or_path,
            revision=model.revision,
            device=device,
            dtype=model.dtype,
            trust_remote_code=model.trust_remote_code,
        )
        if checkpoint.revision != model.revision:
            shutil.rmtree(_get_cache_directory(model), ignore_errors=True)
            raise InputError(
                f"The files of {model.name!r} changed during the run: expected revision "
                f"{model.revision!r}, got {checkpoint.revision!r}. Run again when no process is "
                "writing to them."
            )
        checkpoint.set_precision(model.precision)
        self._backend = HuggingFaceBackend(checkpoint, format=model.format, template=model.template)

    def start_requests(
        self, requests: Sequence[Request], cache_keys: Sequence[str]
    ) -> list[tuple[str, RequestOutput]]:
        """Start inference on `requests`, and return the first reply."""
        prepared_requests = self._backend.prepare_requests(requests)
        if [prepared.cache_key for prepared in prepared_requests] != list(cache_keys):
            raise InputError(
                "Tokenization differs between this worker and the driver. Install the same "
                "versions of transformers and tokenizers on every node."
            )
        self._batches = self._backend.run_requests(prepared_requests)
        return self.compute_next_reply()

    def compute_next_reply(self) -> list[tuple[str, RequestOutput]]:
        """Continue inference up to a reply limit, and return (cache key, output) pairs."""
        reply: list[tuple[str, RequestOutput]] = []
        deadline, byte_count = time.monotonic() + _MAX_REPLY_SECONDS, 0
        for batch in self._batches:
            reply += [(prepared.cache_key, output) for prepared, output in batch]
            byte_count += sum(prepared.array_bytes for prepared, _ in batch)
            if byte_count > _MAX_REPLY_BYTES or time.monotonic() > deadline:
                return reply
        assert reply, "the driver requested a reply, but no request is pending"
        return reply


def initialize_worker(actor: Any, model: ModelSpec, device: str) -> Generator[Any, Any]:
    """Yield the object ref of each initialization call. The driver sends back its result."""
    worker_version, driver_version = (yield actor.get_version.remote()), get_code_version()
    if worker_version != driver_version:
        raise InputError(
            f"Version mismatch: the worker has yeasayer {worker_version}, and the driver has "
            f"{driver_version}. Install the same yeasayer on every node."
        )
    directory = None
    if model.is_directory:
        directory = yield actor.find_model_directory.remote(model)
        if directory is None:
            for chunk in _read_file_chunks(Path(model.name)):
                directory = yield actor.write_file_chunk.remote(model, *chunk)
    yield actor.load_model.remote(model, directory or model.name, device)


def _read_file_chunks(directory: Path) -> Iterator[tuple[str, int, int, bytes]]:
    """Yield (filename, file size, offset, chunk) for the model files in `directory`."""
    from yeasayer.backends.huggingface.model_files import catch_load_errors, list_model_files

    with catch_load_errors(str(directory)):
        file_sizes = {path: path.stat().st_size for path in list_model_files(directory)}
    for path, file_size in file_sizes.items():
        with path.open("rb") as file:
            for offset in range(0, max(file_size, 1), _FILE_CHUNK_BYTES):
                yield path.name, file_size, offset, file.read(_FILE_CHUNK_BYTES)


def _get_cache_directory(model: ModelSpec) -> Path:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE) / "yeasayer" / model.revision.rpartition(":")[2]

"""A frozen sentence encoder as a `Backend`, so that its embeddings are cached."""

from collections.abc import Generator, Sequence
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING

from pydantic import JsonValue

from yeasayer.backends.huggingface.cache_key import compute_embedding_key
from yeasayer.backends.huggingface.model_files import (
    catch_load_errors,
    convert_load_errors,
    resolve_model_location,
)
from yeasayer.core.garbage_collection import pause_garbage_collection
from yeasayer.core.outputs import EMBEDDING, PreparedRequest, RequestOutput
from yeasayer.core.request import Request

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

_BATCH_SIZE = 256


class TextEncoder:
    """Imports torch only when it runs a request."""

    supports_hidden_states = False

    def __init__(
        self, name: str, *, revision: str | None = None, device: str | None = None
    ) -> None:
        self._device_name = device
        with convert_load_errors(name):
            self._location = resolve_model_location(name, revision)

    def get_metadata(self, request: Request) -> dict[str, JsonValue]:
        return {"model": self._location.name, "revision": self._location.revision}

    def prepare_requests(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        revision = self._location.revision
        return [
            PreparedRequest(
                request, compute_embedding_key(revision, request.text), len(request.text) + 1
            )
            for request in requests
        ]

    def run_requests(
        self, prepared_requests: Sequence[PreparedRequest]
    ) -> Generator[list[tuple[PreparedRequest, RequestOutput]]]:
        from yeasayer.backends.huggingface.linears import use_fast_linears
        from yeasayer.backends.huggingface.memory import catch_out_of_memory

        sorted_requests = sorted(prepared_requests, key=lambda prepared: prepared.token_count)
        for batch in batched(sorted_requests, _BATCH_SIZE, strict=False):
            with catch_out_of_memory(self._model.device), use_fast_linears(self._model):
                embeddings = self._model.encode(
                    [prepared.request.text for prepared in batch], show_progress_bar=False
                )
            yield [
                (prepared, RequestOutput(arrays={EMBEDDING: embedding[None]}))
                for prepared, embedding in zip(batch, embeddings, strict=True)
            ]

    @cached_property
    def _model(self) -> SentenceTransformer:
        with pause_garbage_collection():
            from sentence_transformers import SentenceTransformer

        from yeasayer.backends.huggingface.devices import choose_device

        with catch_load_errors(self._location.name):
            model = SentenceTransformer(
                self._location.name,
                revision=self._location.commit,
                device=str(choose_device(self._device_name)),
                model_kwargs={"use_safetensors": True, "dtype": "float32"},
            )
        # The model card refers back to the model, and this cycle would keep the weights in memory.
        model.model_card_data.model = None
        return model

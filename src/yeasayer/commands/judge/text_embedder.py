"""Run the text encoder that a text classifier was fitted on."""

from collections.abc import Sequence
from threading import Lock

import numpy as np

from yeasayer.backends.huggingface.text_encoder import TextEncoder
from yeasayer.core.answers import Answers
from yeasayer.core.arrays import Floats
from yeasayer.core.errors import InputError
from yeasayer.core.outputs import EMBEDDING
from yeasayer.core.request import Request


class TextEmbedder:
    """Raises `InputError` unless the encoder `name` is available at `revision`."""

    def __init__(self, name: str, revision: str) -> None:
        self._encoder, self._lock = TextEncoder(name, revision=revision), Lock()
        if self._encoder.get_metadata(Request("", Answers()))["revision"] != revision:
            raise InputError(
                f"The encoder {name!r} has changed since the text classifier was fitted on its "
                "embeddings. Restore it, or run the audit again."
            )

    def embed_texts(self, texts: Sequence[str]) -> Floats:
        requests = [Request(text, Answers()) for text in dict.fromkeys(texts)]
        # Encoding mutates the tokenizer's settings.
        with self._lock:
            embeddings = {
                prepared.request.text: output.arrays[EMBEDDING][0]
                for batch in self._encoder.run_requests(self._encoder.prepare_requests(requests))
                for prepared, output in batch
            }
        return np.array([embeddings[text] for text in texts])

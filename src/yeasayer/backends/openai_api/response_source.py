"""Track the model and the provider behind a server's responses."""

import threading

from yeasayer.core.errors import InputError, format_values
from yeasayer.core.server_metadata import check_single_provider


class ResponseSource:
    """The model, provider and fingerprints of the responses so far. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._model: str | None = None
        self.provider: str | None = None
        self.fingerprints: frozenset[str] = frozenset()

    def record_response(
        self, model: str | None, provider: str | None, fingerprint: str | None = None
    ) -> None:
        """Require the first response's model and provider. A mismatch is not recorded."""
        with self._lock:
            check_single_provider([self.provider, provider])
            if self._model and model and model != self._model:
                raise InputError(
                    f"The server returned responses from more than one model: {self._model!r} and "
                    f"{format_values([model])}. Pass a model name with a fixed version."
                )
            self._model = self._model or model
            self.provider = self.provider or provider
            if fingerprint:
                self.fingerprints |= {fingerprint}

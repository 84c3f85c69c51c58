"""Edits to a model's activations, applied from the last prompt token onwards."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from yeasayer.core.arrays import Floats


@dataclass(frozen=True, eq=False)
class ActivationEdit:
    """Adds `write * (bias + activation @ read)`, which is a constant vector if `read` is None.

    For the site "state", `layer` indexes the stored hidden states: it is the input of that block,
    and the last index is the normalized final state. The site "heads" is a block's concatenated
    attention head outputs, before the output projection.
    """

    site: Literal["state", "heads"]
    layer: int
    write: Floats
    read: Floats | None = None
    bias: float = 1.0


@dataclass(frozen=True, eq=False)
class Steering:
    """Edits applied together. Requests that share one instance are steered as one batch."""

    edits: tuple[ActivationEdit, ...]

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for edit in self.edits:
            digest.update(
                repr((edit.site, edit.layer, float(edit.bias), edit.read is None)).encode()
            )
            for vector in (edit.write, edit.read):
                digest.update(b"" if vector is None else vector.astype(np.float32).tobytes())
        return digest.hexdigest()

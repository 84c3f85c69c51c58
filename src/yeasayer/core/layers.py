"""Selection of the layers whose hidden states are stored."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from yeasayer.core.arrays import Floats, HiddenStates
from yeasayer.core.errors import InputError

LayerSelection = str | int | Sequence[int | str]
# A key of a backend's metadata. It is present, and False, only if every layer must always run.
EARLY_EXIT = "early_exit"

_STRIDE_PATTERN = re.compile(r"every-([1-9][0-9]{0,3})")
_RANGE_PATTERN = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")


def format_layer_selection(selection: LayerSelection) -> str:
    return str(selection) if isinstance(selection, str | int) else ",".join(map(str, selection))


def parse_layer_selection(selection: str, last_layer: int) -> tuple[int, ...]:
    """Parse a selection such as "8,16,20-24" or "every-4" into sorted layer indices.

    `last_layer` is always included. An empty tuple means that all layers are selected.
    """
    indices = {last_layer}
    for part in selection.replace(" ", "").lower().split(","):
        if stride := _STRIDE_PATTERN.fullmatch(part):
            indices.update(range(0, last_layer, int(stride[1])))
        elif (span := _RANGE_PATTERN.fullmatch(part)) and int(span[1]) <= int(
            span[2] or span[1]
        ) <= last_layer:
            indices.update(range(int(span[1]), int(span[2] or span[1]) + 1))
        else:
            raise InputError(
                f"--layers must select layers from 0 to {last_layer}; got {part!r}. Use a form "
                "such as 8,16,20-24 or every-4."
            )
    return tuple(sorted(indices)) if len(indices) <= last_layer else ()


@dataclass(frozen=True)
class LayerSubset:
    """`HiddenStates` for a subset of layers, indexed by their layer indices in the model."""

    states: HiddenStates
    layer_indices: Sequence[int]

    @property
    def shape(self) -> tuple[int, ...]:
        trial_count, _, hidden_size = self.states.shape
        return trial_count, self.layer_indices[-1] + 1, hidden_size

    def get_layer(self, index: int) -> Floats:
        return self.states.get_layer(self.layer_indices.index(index))


def get_layer_indices(states: HiddenStates) -> list[int]:
    return [*(states.layer_indices if isinstance(states, LayerSubset) else range(states.shape[1]))]

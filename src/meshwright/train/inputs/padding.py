"""The values with which inputs may be padded when ranks pass different lengths."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Hashable, Mapping

from torch import nn

from meshwright.graph.structure import Structure
from meshwright.train.config.options import unknown

PadValues = Mapping[Hashable, float]

# Hugging Face's conventions. They apply only with a mask, which hides the padded tokens.
_TOKENS = ("input_ids", "decoder_input_ids")
_LABELS = ("labels", "shift_labels")
_ZEROED = (
    "attention_mask",
    "decoder_attention_mask",
    "token_type_ids",
    "position_ids",
    "inputs_embeds",
)


class Padding:
    def __init__(self, model: nn.Module, pad_values: PadValues | None) -> None:
        if pad_values is not None and not isinstance(pad_values, Mapping):
            raise TypeError(f"pad_values must map input names to numbers, not be {pad_values!r}")
        config = getattr(model, "config", None)
        self._given, self._token = pad_values, getattr(config, "pad_token_id", None) or 0
        self._parameters = _parameters_of(model)

    def value(self, structure: Structure, name: Hashable, dims: Collection[int]) -> float | None:
        """The value to pad these dims of an input with, if one is known."""
        # Hugging Face's values are for dim 1 only: in a mask of four dims, 0 means "attend".
        if self._given is None and set(dims) != {1}:
            return None
        if not self._given or name in self._given:
            return self._values(structure).get(name)
        # A key inside an argument, such as an index into a list, is not the argument's own.
        nested = {path[-1] for path in structure.paths if len(path) > 2}
        for keys in self._keys():
            if name in keys and name not in nested and (given := keys & self._given.keys()):
                return self._given[given.pop()]
        if not nested:
            self._require_arguments(self._given)
        return None

    def _keys(self) -> list[set[Hashable]]:
        """The name of each of forward's arguments, with its position if it has one."""
        return [
            {each.name, at} if each.kind <= each.POSITIONAL_OR_KEYWORD else {each.name}
            for at, each in enumerate(self._parameters)
        ]

    def _require_arguments(self, given: PadValues) -> None:
        """Raise TypeError for a key that forward lacks. A ValueError would mean "run eagerly"."""
        kinds = {each.kind for each in self._parameters}
        for key in given if self._parameters else ():
            is_position = isinstance(key, int)
            rest = (
                inspect.Parameter.VAR_POSITIONAL if is_position else inspect.Parameter.VAR_KEYWORD
            )
            if rest not in kinds and not any(key in keys for keys in self._keys()):
                names = [each.name for each in self._parameters]
                raise TypeError(str(unknown("input in pad_values", key, names)))

    def _values(self, structure: Structure) -> PadValues:
        if self._given is not None or all(path[-1] != "attention_mask" for path in structure.paths):
            return self._given or {}
        values: dict[Hashable, float] = dict.fromkeys(_ZEROED, 0)
        return values | dict.fromkeys(_TOKENS, self._token) | dict.fromkeys(_LABELS, -100)


def _parameters_of(model: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):  # TorchScript has none
        return []

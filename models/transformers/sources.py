"""Says which of a checkpoint's tensors each of a transformers model's weights is made of, without reading any."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


class WeightSources:
    """Follows transformers' own rules for renaming and converting the tensors `stored_names` into a model's weights."""

    def __init__(self, empty_model: Any, stored_names: Iterable[str]) -> None:
        self.shapes = {name: tensor.shape for name, tensor in empty_model.state_dict().items()}
        self.weight_of: dict[str, str] = {}  # by stored name; a tensor that the model has no use for is left out
        self.parts_of: defaultdict[str, list[str]] = defaultdict(list)  # the stored names, by the weight's name
        # For each tensor that is not only renamed: its converter, and its place among that converter's inputs.
        self._conversions: dict[str, tuple[Any, int]] = {}

        rules = get_model_conversion_mapping(empty_model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {
            pattern: (rule, place) for rule in converters for place, pattern in enumerate(rule.source_patterns)
        }
        for stored in stored_names:
            name, pattern = rename_source_key(stored, renamings, converters, empty_model.base_model_prefix, self.shapes)
            if name not in self.shapes and stored in self.shapes:
                name = stored
                pattern = None
            if name in self.shapes:
                self.weight_of[stored] = name
                self.parts_of[name].append(stored)
                if pattern:
                    self._conversions[stored] = by_pattern[pattern]

    def is_converted(self, stored: str) -> bool:
        """Returns whether transformers joins, splits or rearranges that tensor, and so needs its numbers."""
        return stored in self._conversions

    def is_only_stacked(self, stored: str, place: int) -> bool:
        """Returns whether an expert's tensor is taken as it is, or only stacked and joined as part `place`."""
        if stored not in self._conversions:
            return True
        converter, found_place = self._conversions[stored]
        operations = [(type(operation).__name__, vars(operation).get("dim")) for operation in converter.operations]
        stacking = [("MergeModulelist", 0), ("Concatenate", 1)]
        return found_place == place and operations in (stacking, stacking[:1])

    def whole_tensor_of(self, name: str) -> str | None:
        """Returns the stored name of a weight that is one of the checkpoint's tensors as it is, or else None."""
        parts = self.parts_of.get(name, [])
        return parts[0] if len(parts) == 1 and not self.is_converted(parts[0]) else None

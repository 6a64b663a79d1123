"""Match a model's classes with a dataset's by name, and score results through that mapping."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lfzoo.classes import IGNORE, match_names
from lfzoo.core import LightFieldModel
from lfzoo.data.base import Scenes, create_lookup_table, get_class_indices, remap_labels
from lfzoo.errors import (
    LFZooTypeError,
    LFZooValueError,
    format_close_matches,
    format_truncated_list,
)
from lfzoo.evaluation.metrics import Confusion
from lfzoo.results.segmentation import Segmentation

type ClassMap = Mapping[str, str | Sequence[str] | None]
"""`{"rider": "person"}`, or `{"human": ["rider", "person"]}`. None excludes a class."""

WILDCARD = "*"
"""In a `ClassMap`: each class of the model that would otherwise match none of the data's."""


def _flatten_class_map(class_map: ClassMap) -> dict[str, str | None]:
    """Return the new name of each old name."""
    if not isinstance(class_map, Mapping):
        raise LFZooTypeError(
            f"class_map must be a dict such as {{'rider': 'person'}}, got {class_map!r}"
        )
    renames: dict[str, str | None] = {}
    for key, value in class_map.items():
        if not isinstance(key, str) or not isinstance(value, str | Collection | None):
            raise LFZooTypeError(f"class_map must contain class names, got {key!r}: {value!r}")
        entries = {key: value} if isinstance(value, str | None) else dict.fromkeys(value, key)
        if duplicates := entries.keys() & renames.keys():
            raise LFZooValueError(
                f"class_map names {format_truncated_list(sorted(duplicates))} twice, expected once"
            )
        renames |= entries
    return renames


def _rename_classes(
    class_names: Sequence[str], new_names: Mapping[str, str | None]
) -> list[str | None]:
    keys = list(new_names)
    return [
        name if index is None else new_names[keys[index]]
        for name, index in zip(class_names, match_names(class_names, keys), strict=True)
    ]


def match_classes(
    model_names: Sequence[str], data_names: Sequence[str], class_map: ClassMap | None = None
) -> tuple[list[str], list[int], list[int]]:
    """Determine the classes to score.

    Args:
        model_names: The model's classes.
        data_names: The dataset's classes.
        class_map: Renames classes of both before they are matched.

    Returns:
        The scored classes, and the index among them of each model class and each data class. An
        unmatched class has 255: predicting it is an error, and pixels labelled with it are ignored.
    """
    numbered_names = [f"class {index}" for index in range(len(data_names))]
    if list(model_names) == numbered_names and not class_map:
        model_names = data_names
    renames = _flatten_class_map(class_map or {})
    for key in renames.keys() - {WILDCARD}:
        if match_names([key], model_names) == match_names([key], data_names) == [None]:
            raise LFZooValueError(
                f"class_map names {key!r}, which neither the model nor the data has; the nearest "
                f"are {format_close_matches(key, dict.fromkeys([*model_names, *data_names]))}"
            )
    model_classes = _rename_classes(model_names, renames)
    data_classes = _rename_classes(data_names, renames)
    candidates = [name for name in dict.fromkeys(data_classes) if name is not None]
    for target in filter(None, renames.values()):
        if get_class_indices([target], candidates) == [IGNORE]:
            raise LFZooValueError(
                f"class_map maps to {target!r}, expected one of the data's classes "
                f"({format_truncated_list(candidates)}) or a name that some of them merge into"
            )
    indices = get_class_indices(model_classes, candidates)
    if WILDCARD in renames:
        model_classes = [
            renames[WILDCARD] if index == IGNORE else name
            for name, index in zip(model_classes, indices, strict=True)
        ]
        indices = get_class_indices(model_classes, candidates)

    scored_names = [name for index, name in enumerate(candidates) if index in indices]
    missing_names = [name for name in candidates if name not in scored_names]
    has_extra_classes = any(
        name and index == IGNORE for name, index in zip(model_classes, indices, strict=True)
    )
    # Unmatched names on both sides may be synonyms, which only the user can confirm.
    if not scored_names or (has_extra_classes and missing_names):
        raise LFZooValueError(
            f"the model's {len(model_names)} classes ({format_truncated_list(model_names, 4)}) "
            f"are not the data's {len(data_names)}: it lacks "
            f"{format_truncated_list(missing_names)}. Train it on this data first, or map "
            "equivalent classes with class_map={'old': 'new'} or --map old=new; "
            "a class that is mapped to nothing is excluded"
        )
    return (
        scored_names,
        get_class_indices(model_classes, scored_names),
        get_class_indices(data_classes, scored_names),
    )


class Scorer:
    """Accumulates one model's scores on one dataset.

    Args:
        model: Provides the classes and the protocol.
        scenes: The dataset.
        class_map: As for `evaluate`.
        protocol: The name of one of `model.protocols`.

    Attributes:
        scenes: The dataset, with labels that index the scored classes.
        excluded_classes: The dataset's classes that are not scored.
        confusion: The accumulated counts.
    """

    def __init__(
        self,
        model: LightFieldModel,
        scenes: Scenes,
        class_map: ClassMap | None = None,
        protocol: str = "default",
    ) -> None:
        self.protocol = model.protocol(protocol)
        names, model_indices, data_indices = match_classes(
            model.class_names, scenes.class_names, class_map
        )
        renames = {
            name: None if index == IGNORE else names[index]
            for name, index in zip(scenes.class_names, data_indices, strict=True)
        }
        self.excluded_classes = [name for name, target in renames.items() if target is None]
        if self.protocol.unknown_colour_class is not None:
            scenes = scenes.with_colour_labels(self.protocol.unknown_colour_class)
        self.scenes = scenes.with_classes(names, renames)
        self.confusion = Confusion(names, self.protocol.empty_classes_count)
        self._lookup_table = create_lookup_table(model_indices)

    def map_labels(self, labels: Tensor) -> Tensor:
        """Convert the model's class indices to those of `scenes`.

        Args:
            labels: Predicted labels of any shape.
        """
        return remap_labels(labels, self._lookup_table)

    def add_result(self, result: Segmentation, labels: Tensor) -> float | None:
        """Count one scene, and return its mIoU.

        Args:
            result: The prediction.
            labels: The ground truth `[H, W]`, from `scenes`.
        """
        predicted, target = self.protocol.scored(result, labels)
        return self.confusion.add(self.map_labels(predicted), target)

    def compute_scores(self, class_mask: Tensor | None = None) -> dict[str, Any]:
        """Return `Confusion.scores`, or raise if no pixel was scored.

        Args:
            class_mask: As for `Confusion.scores`.
        """
        if not torch.any(self.confusion.counts):
            raise LFZooValueError(f"{self.scenes} has no labelled pixel of the scored classes")
        return self.confusion.scores(class_mask)

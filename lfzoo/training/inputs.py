"""Resolve and validate the arguments of `train`: the data, the model and the recipe."""

import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lfzoo.classes import match_names
from lfzoo.core import LightFieldModel
from lfzoo.core.inference_optimisation import is_prepared
from lfzoo.core.loading import build_model
from lfzoo.core.recipes import Recipe, find_recipe
from lfzoo.data import Augmentation, Scenes, as_scenes, open_dataset
from lfzoo.errors import (
    LFZooTypeError,
    LFZooValueError,
    format_close_matches,
    format_truncated_list,
)
from lfzoo.factory import create_model, is_saved_model
from lfzoo.training.feature_batches import supports_feature_cache
from lfzoo.training.initialisation import uses_adapter
from lfzoo.training.run_directory import Settings
from lfzoo.training.validation import is_dense

PathLike = str | os.PathLike[str]
DatasetPair = tuple[Dataset[Any], Dataset[Any] | None]

_MIN_SCENE_COUNT_FOR_VALIDATION = 3


def open_splits(
    data: PathLike | DatasetPair,
    class_names: Sequence[str] | None,
    stored_settings: Settings,
    **reader_options: Any,
) -> DatasetPair:
    """Return the training set and the validation set, which is None if no scene can be spared."""
    if not isinstance(data, str | os.PathLike):
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise LFZooTypeError(
                "data must be a directory, or a pair (training, validation) of datasets, "
                f"got {type(data).__name__}"
            )
        if any(value not in (None, "auto") for value in reader_options.values()):
            raise LFZooValueError(
                "grid, centre and orientation apply only if data is a directory; "
                "pass them to open_dataset"
            )
        return data[0], data[1]

    if reader_options["orientation"] == "auto":  # detection may have changed since the run began
        reader_options["orientation"] = stored_settings.get("orientation") or "auto"
    dataset = open_dataset(Path(data), "train+val", class_names, **reader_options)
    by_position = "migrated_from" in stored_settings
    has_few_scenes = len(dataset) < _MIN_SCENE_COUNT_FOR_VALIDATION
    if dataset.has_automatic_split and has_few_scenes and not by_position:
        return dataset, None
    try:
        training_set = dataset.open_split("train", by_position=by_position)
    except LFZooValueError:
        if not dataset.has_automatic_split:
            raise
        return dataset, None
    try:
        return training_set, dataset.open_split("val", by_position=by_position)
    except LFZooValueError:  # it has no labelled scene
        return training_set, None


def convert_to_scenes(
    splits: DatasetPair, class_names: Sequence[str]
) -> tuple[Scenes, Scenes | None]:
    """Return both splits as `Scenes` with the training set's class indices."""
    training_scenes = as_scenes(splits[0], class_names)
    if splits[1] is None:
        return training_scenes, None
    class_names = training_scenes.class_names
    validation_scenes = as_scenes(splits[1], class_names)
    if validation_scenes.class_names == class_names:
        return training_scenes, validation_scenes
    indices = match_names(validation_scenes.class_names, class_names)
    pairs = zip(validation_scenes.class_names, indices, strict=True)
    if unknown_names := [name for name, index in pairs if index is None]:
        raise LFZooValueError(
            f"the validation set has classes that the training set lacks: "
            f"{format_truncated_list(unknown_names)}; rename or drop them with "
            "dataset.with_classes(names, mapping)"
        )
    return training_scenes, validation_scenes.with_classes(class_names)


def validate_labels(
    training_scenes: Scenes, validation_scenes: Scenes | None, disparity_source: str
) -> tuple[tuple[int, int], Tensor]:
    """Check every scene. Return the minimum training size, and each class's pixel count `[C]`."""
    min_size, pixel_counts = training_scenes.validate_scenes(disparity_source)
    if (pixel_counts > 0).sum() < 2:
        raise LFZooValueError(
            "the training labels contain fewer than two classes; class indices start at 0, "
            "and 255 means unknown"
        )
    if validation_scenes and not validation_scenes.validate_scenes(disparity_source)[1].any():
        raise LFZooValueError("the validation scenes have no labelled pixel")
    return min_size, pixel_counts


def create_named_model(
    name: PathLike,
    pretrained: bool,
    pretrained_backbone: bool | PathLike,
    options: dict[str, Any],
    stored_settings: Settings,
) -> LightFieldModel:
    """Create the initial model. For a resumed run, `name` means what it meant at the start."""
    is_resumed = stored_settings.get("model") == os.fspath(name)
    if is_saved_model(name) or "checkpoint_path" in options:
        return create_model(name, pretrained, **options)
    if pretrained:
        tag_name = stored_settings["origin"] if is_resumed else None
        return create_model(tag_name or name, pretrained=True, **options)
    if is_resumed:
        model = build_model(str(name), stored_settings["options"] | options)
    else:
        model = create_model(name, **options)
    if pretrained_backbone:
        is_path = isinstance(pretrained_backbone, str | os.PathLike)
        model.load_pretrained_parts(pretrained_backbone if is_path else None)
    return model


def validate_model(model: object) -> None:
    """Raise unless `model` can be trained, and loaded again after it is saved."""
    if not isinstance(model, LightFieldModel):
        raise LFZooTypeError(
            f"model must be a name or a LightFieldModel, got {type(model).__name__}; "
            "for several GPUs, pass the unwrapped model and run under torchrun"
        )
    if is_prepared(model):
        raise LFZooValueError("model was prepared for inference; train the original instead")
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters()):
        raise LFZooValueError(
            "model has 16-bit weights, which lose small updates; pass model.float(), "
            "and select mixed precision with precision="
        )
    model.check_saveable()


def unfreeze_model(model: LightFieldModel) -> None:
    """Make the backbones and the other pretrained modules trainable."""
    for module in model.modules():
        if hasattr(module, "built_frozen"):
            module.freeze(False)  # type: ignore[operator]
    for component in model.pretrained_parts():
        component.module.requires_grad_()


def validate_recipe(recipe: Recipe) -> None:
    """Check the fields that `Recipe` cannot, since it does not know `Augmentation`."""
    keywords = [entry.name for entry in fields(Augmentation) if entry.name != "size"]
    for name in recipe.augmentation.keys() - set(keywords):
        raise LFZooTypeError(
            f"augmentation has the unknown key {name!r}; "
            f"the closest are {format_close_matches(name, keywords)}"
        )
    Augmentation((1, 1), **recipe.augmentation)


def select_recipe(
    requested_recipe: str | Recipe | None,
    changes: dict[str, Any],
    model: LightFieldModel,
    splits: tuple[Scenes, Scenes | None],
    min_size: tuple[int, int],
    stored_settings: Settings,
) -> Recipe:
    """Return the recipe, adapted to the model and the scenes, with the user's changes applied."""
    if "migrated_from" in stored_settings:
        changes = {**changes, "initialise_classes": False}
    if stored_settings.get("migrated_from") == "0.1":  # every model had the same default
        return find_recipe(requested_recipe or "default").changed(**changes)
    recipe = find_recipe(requested_recipe or model.default_recipe)
    caches_features = bool(changes.get("keep", recipe.keep))
    if caches_features and not supports_feature_cache(model):
        if requested_recipe or "keep" in changes:
            raise LFZooValueError(
                "the recipe caches the features of a frozen `encode`, but the model has none, "
                "trains it, or runs more than `encode` and `decode`; pass recipe='default'"
            )
        caches_features = False
    if recipe.keep and not caches_features:  # its crop size is meant for maps, not for images
        recipe = find_recipe("default")
    if "initialise_classes" in changes:  # `adapt` reads it
        recipe = recipe.changed(initialise_classes=changes["initialise_classes"])
    if recipe.adapt:
        recipe = recipe.adapt(recipe, model, min_size)
    has_default_steps = "steps" not in changes and not isinstance(requested_recipe, Recipe)
    # Gradient steps can degrade a fitted adapter, so they need dense labels and a validation score.
    if has_default_steps and uses_adapter(model, recipe) and not all(map(is_dense, splits)):
        recipe = recipe.changed(steps=0)
    return recipe.changed(**changes)

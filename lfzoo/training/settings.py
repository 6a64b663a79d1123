"""The contents of `run.json`: the settings that must be unchanged for a run to resume.

Every stored name is spelled out here, so that renaming Python code cannot block resuming.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from lfzoo.core import LightFieldModel
from lfzoo.core.recipes import Epochs, Keep, Optimiser, Poly, Recipe
from lfzoo.data import Augmentation, Scenes
from lfzoo.data.datasets import LightFieldDataset
from lfzoo.errors import LFZooValueError
from lfzoo.training.run_directory import SETTINGS_FILE, Settings, find_changed_keys, read_settings

FORMAT_VERSION = 1

# The other fields change a run's length or cost, but not the result of a step.
_RECIPE_FIELDS = (
    "steps", "batch_size", "learning_rate", "optimiser", "schedule", "loss", "class_weights",
    "clip", "crop", "fit_crop", "augmentation", "choose_views", "keep", "sync_batch_norm",
    "precision", "protocol", "validate_every", "validate_from",
)  # fmt: skip
_TYPE_NAMES: dict[type, str] = {
    Augmentation: "augmentation",
    Epochs: "epochs",
    Keep: "feature_cache",
    Optimiser: "optimiser",
    Poly: "polynomial",
}
_BUILT_IN_FUNCTION = "built_in"
_TYPE_NAMES_0_2 = {
    "Augmentation": "augmentation",
    "Epochs": "epochs",
    "Keep": "feature_cache",
    "Optimiser": "optimiser",
    "Poly": "polynomial",
}
_FUNCTION_NAMES_0_2 = ("disturb_centre", "recolour_each_view")
_MAX_STORED_ELEMENT_COUNT = 256


def convert_to_json(value: Any, max_depth: int = 8) -> Any:
    """Return `value` as JSON that is equal in every process, unlike a `repr`."""
    convert = partial(convert_to_json, max_depth=max_depth - 1)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Tensor | np.ndarray):
        is_small = math.prod(value.shape) <= _MAX_STORED_ELEMENT_COUNT
        return value.tolist() if is_small else list(value.shape)
    if hasattr(value, "__qualname__"):  # a function or a class
        is_built_in = str(getattr(value, "__module__", "")).startswith("lfzoo.")
        return _BUILT_IN_FUNCTION if is_built_in else value.__qualname__
    type_name = _TYPE_NAMES.get(type(value), type(value).__qualname__)
    if max_depth == 0:
        return type_name
    if isinstance(value, Mapping):
        return {str(key): convert(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert(item) for item in value]
    if isinstance(value, partial):
        return convert([value.func, value.args, value.keywords])
    if is_dataclass(value):
        field_values = {item.name: getattr(value, item.name) for item in fields(value)}
        return {type_name: convert_to_json(field_values, max_depth)}
    if isinstance(value, nn.Module):
        attributes = {
            name: item
            for name, item in vars(value).items()
            if not name.startswith("_") and name != "training"
        }
        attributes |= dict(value.named_buffers(recurse=False)) | dict(value.named_children())
        return {type_name: convert(attributes)}
    return type_name


def describe_model(model: LightFieldModel) -> dict[str, Any]:
    """Return the settings that identify the architecture, the classes and the initial tag."""
    config = model.get_config()
    return {
        "architecture": config.architecture,
        "options": config.options,
        "class_names": config.class_names,
        "origin": config.origin,
    }


def describe_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe's fields that affect the result of a step."""
    return {name: convert_to_json(getattr(recipe, name)) for name in _RECIPE_FIELDS}


def describe_data(splits: list[Scenes]) -> dict[str, Any]:
    """Return digests of the scenes' names and, for directories, of their contents."""
    names = "/".join(
        scenes.get_scene_name(index) for scenes in splits for index in range(len(scenes))
    )
    # Any other dataset may return different items on each access.
    datasets = [scenes for scenes in splits if isinstance(scenes, LightFieldDataset)]
    return {
        "scenes": hashlib.sha256(names.encode(errors="surrogateescape")).hexdigest(),
        "labels_or_views": [dataset.compute_fingerprint() for dataset in datasets],
        "orientation": str(datasets[0].orientation) if datasets else None,
    }


def read_run_settings(directory: Path) -> dict[str, Any]:
    """Return the settings of the training run in `directory`, in the current format, or `{}`."""
    settings = read_settings(directory, "scenes")
    if settings.get("format_version", 0) > FORMAT_VERSION:
        raise LFZooValueError(
            f"{directory / SETTINGS_FILE} was written by a newer lfzoo; upgrade to resume it"
        )
    return migrate_settings(settings) if settings else {}


def migrate_settings(settings: Settings) -> dict[str, Any]:
    """Convert settings of lfzoo 0.1 or 0.2, which had no version and stored Python names."""
    if "format_version" in settings:
        return dict(settings)
    migrated = {
        name: _rename_python_names(value) if name in (*_RECIPE_FIELDS, "transform") else value
        for name, value in settings.items()
    }
    release = "0.1" if "sgd" in settings else "0.2"
    return {"format_version": FORMAT_VERSION, "migrated_from": release, **migrated}


def _rename_python_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            _TYPE_NAMES_0_2.get(key, key): _rename_python_names(item) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_rename_python_names(item) for item in value]
    return _BUILT_IN_FUNCTION if value in _FUNCTION_NAMES_0_2 else value


def find_differences(stored_settings: Settings, settings: Settings) -> list[str]:
    """Return the names of the settings that prevent resuming. Unrecorded ones cannot differ."""
    changed_names = find_changed_keys(stored_settings, settings)
    if "steps" in changed_names and settings["steps"] > stored_settings["steps"]:
        changed_names.remove("steps")
    # A later release may state an option that was a default when the run started.
    options = settings["options"]
    is_migrated = "migrated_from" in stored_settings
    has_stored_options = options | stored_settings.get("options", {}) == options
    if is_migrated and has_stored_options and "options" in changed_names:
        changed_names.remove("options")
    uses_sgd = "SGD" in str(settings["optimiser"])
    if stored_settings.get("sgd", uses_sgd) != uses_sgd:  # all that 0.1 stored of the optimiser
        changed_names.append("optimiser")
    return changed_names

"""A PyTorch model zoo for light-field semantic segmentation."""

import importlib
from typing import TYPE_CHECKING, Any

from lfzoo.errors import LFZooError
from lfzoo.version import __version__ as __version__

if TYPE_CHECKING:
    from lfzoo import data, export, ops, training
    from lfzoo.core import Outputs, Request
    from lfzoo.core.protocols import Protocol
    from lfzoo.core.recipes import Recipe, register_recipe
    from lfzoo.factory import (
        LightFieldModel,
        create_model,
        list_models,
        list_pretrained,
        register_model,
        register_tag,
    )
    from lfzoo.io.reader import find_orientation, read_light_field
    from lfzoo.results.segmentation import Camera, Segmentation
    from lfzoo.weights import (
        Checkpoint,
        CheckpointFormat,
        Citation,
        DriveFile,
        HubFile,
        LocalFile,
        PretrainedPart,
        Tag,
        register_checkpoint_format,
    )

__all__ = [
    "Camera",
    "Checkpoint",
    "CheckpointFormat",
    "Citation",
    "DriveFile",
    "HubFile",
    "LFZooError",
    "LightFieldModel",
    "LocalFile",
    "Outputs",
    "PretrainedPart",
    "Protocol",
    "Recipe",
    "Request",
    "Segmentation",
    "Tag",
    "create_model",
    "data",
    "export",
    "find_orientation",
    "list_models",
    "list_pretrained",
    "ops",
    "read_light_field",
    "register_checkpoint_format",
    "register_model",
    "register_recipe",
    "register_tag",
    "training",
]

# Importing torch takes seconds, which `lfzoo --help` must not wait for, so each name is imported on
# first use. These are the imports above, which type checkers and `lint-imports` read.
_LAZY_SUBPACKAGES = ("data", "export", "ops", "training")
_LAZY_IMPORTS = {
    "lfzoo.core": ("Outputs", "Request"),
    "lfzoo.core.protocols": ("Protocol",),
    "lfzoo.core.recipes": ("Recipe", "register_recipe"),
    "lfzoo.factory": (
        "LightFieldModel",  # through the factory, which registers the tags that `init_from` takes
        "create_model",
        "list_models",
        "list_pretrained",
        "register_model",
        "register_tag",
    ),
    "lfzoo.io.reader": ("find_orientation", "read_light_field"),
    "lfzoo.results.segmentation": ("Camera", "Segmentation"),
    "lfzoo.weights": (
        "Checkpoint",
        "CheckpointFormat",
        "Citation",
        "DriveFile",
        "HubFile",
        "LocalFile",
        "PretrainedPart",
        "Tag",
        "register_checkpoint_format",
    ),
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_SUBPACKAGES:
        return importlib.import_module(f"lfzoo.{name}")
    for module_name, names in _LAZY_IMPORTS.items():
        if name in names:
            return getattr(importlib.import_module(module_name), name)
    raise AttributeError(f"module 'lfzoo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

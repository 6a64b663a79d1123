"""`create_model`, which builds a model by name, and `convert_checkpoint`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import lfzoo.models  # noqa: F401 (registers the families)
from lfzoo.arguments import validate_integer
from lfzoo.classes import Colour, validate_class_names
from lfzoo.core import LightFieldModel, loading
from lfzoo.core.loading import is_saved_model
from lfzoo.core.registry import (
    list_models,
    list_pretrained,
    load_entry_points,
    register_model,
    register_tag,
)
from lfzoo.errors import LFZooError, LFZooTypeError, LFZooValueError, WeightsError
from lfzoo.weights.checkpoints import FORMATS, Checkpoint, read_checkpoint
from lfzoo.weights.pretrained import cache_checkpoint
from lfzoo.weights.tags import TAGS, Tag

__all__ = [
    "LightFieldModel",
    "convert_checkpoint",
    "create_model",
    "is_saved_model",
    "list_models",
    "list_pretrained",
    "register_model",
    "register_tag",
]


def create_model(
    name: str | os.PathLike[str],
    pretrained: bool = False,
    num_classes: int | None = None,
    checkpoint_path: str | os.PathLike[str] | None = None,
    pretrained_backbone: bool | str | os.PathLike[str] = False,
    *,
    class_names: Sequence[str] | None = None,
    class_colours: Sequence[Colour] | None = None,
    **options: Any,
) -> LightFieldModel:
    """Build a model. No network is used unless weights are requested and not cached.

    Args:
        name: `architecture` or `architecture.tag`; or a saved model, whose weights are always
            loaded: its directory, a run directory, or `hf-hub:owner/repo[@revision]`.
        pretrained: Whether to load the tag's weights: every tensor, or an error.
        num_classes: The class count. If the weights have another, the classifiers are replaced.
        checkpoint_path: A file to load: a saved model's, a run's, Lightning's, a state dict,
            or a checkpoint of the family's authors.
        pretrained_backbone: Without other weights, load the model's pretrained parts. A path
            replaces the download of the backbone's file.
        class_names: The classes. Names that the weights have retain their classifier rows.
        class_colours: One (red, green, blue) for each class, for the model's output images.
        **options: The family's options, such as `backbone` or `width`.

    Returns:
        The model; in eval mode if all of its weights were loaded.
    """
    if not isinstance(name, str | os.PathLike):
        raise LFZooTypeError(f"name must be a string or a path, got name={name!r}")
    if num_classes is not None:
        num_classes = validate_integer("num_classes", num_classes)
    if class_names is not None:
        class_names = validate_class_names(class_names)
        if num_classes not in (None, len(class_names)):
            raise LFZooValueError(
                f"got num_classes={num_classes} and {len(class_names)} class_names; "
                "pass only one of them"
            )
        num_classes = len(class_names)
    if checkpoint_path is not None and (pretrained or is_saved_model(name)):
        raise LFZooValueError(
            f"got checkpoint_path={os.fspath(checkpoint_path)!r} and the weights of {name}; "
            "pass only one of them"
        )
    # NumPy and torch scalars become Python's, which a config can store.
    options = {
        key: value.item() if getattr(value, "ndim", None) == 0 else value
        for key, value in options.items()
    }

    model: LightFieldModel
    if not isinstance(name, str) or is_saved_model(name):
        model = _load_saved_model(name, options)
    elif pretrained:
        model = loading.load_pretrained_model(name, options)
    elif checkpoint_path is not None:
        path = Path(checkpoint_path).expanduser()
        model = loading.load_checkpoint_file(name, path, options, class_names)
    else:
        model = _create_untrained_model(name, options, num_classes, class_names)
        file = pretrained_backbone if isinstance(pretrained_backbone, str | os.PathLike) else None
        if pretrained_backbone and not model.load_pretrained_parts(file):
            raise WeightsError(
                f"{name} has no pretrained parts; omit pretrained_backbone, "
                "or override the model's pretrained_parts()"
            )
    if num_classes is not None:
        model.set_classes(class_names or num_classes)
    if class_colours is not None:
        model.class_colours = class_colours
    return model


def _load_saved_model(name: str | os.PathLike[str], options: dict[str, Any]) -> LightFieldModel:
    checkpoint = loading.read_saved_model(name)
    if not (checkpoint.is_saved_model and checkpoint.architecture):
        raise WeightsError(
            f"{name} is not a saved model; pass the architecture's name "
            f"({checkpoint.architecture or 'see `lfzoo list`'}), and this file as "
            "checkpoint_path= or --checkpoint"
        )
    return loading.restore_model(checkpoint.architecture, options, checkpoint, name)


def _create_untrained_model(
    name: str, options: dict[str, Any], class_count: int | None, class_names: Sequence[str] | None
) -> LightFieldModel:
    options = loading.get_default_options(name) | options
    model: LightFieldModel = loading.build_model(name, options, class_count)
    if class_names and not model.origin:  # random rows belong to no class
        model.name_classes(class_names)
    elif class_names:  # a user's factory loads weights, whose rows `class_count` has replaced
        with suppress(LFZooError):  # the factory may require `num_classes`
            model = loading.build_model(name, options)
    return model


def convert_checkpoint(
    file: Path, tag_name: str | None = None, *, overwrite: bool = False
) -> tuple[Tag, Path]:
    """Store a published checkpoint in the cache, where `pretrained=True` finds it.

    Args:
        file: The checkpoint, as its authors published it.
        tag_name: `tag` or `architecture.tag`. Required if the file matches several tags.
        overwrite: Whether to replace a cached file that the manifest does not list.

    Returns:
        The tag, and the path of the cached file.
    """
    load_entry_points()
    file = file.expanduser()
    checkpoint, tags = _identify_checkpoint(file, TAGS.get(tag_name or ""))
    choices = " or ".join(f"--tag {tag.name}" for tag in tags)
    if tag_name:
        tags = [tag for tag in tags if tag_name.lstrip(".") in (tag.name, tag.tag)]
    if not tags:
        raise WeightsError(
            f"{file} is not {tag_name}; its tensors, run name and path match {choices}. "
            "If only its path is misleading, move or rename it"
        )
    if len(tags) > 1:
        raise WeightsError(f"{file} does not identify its training data; add {choices}")
    loading.validate_tag_checkpoint(tags[0], checkpoint, file)
    return tags[0], cache_checkpoint(tags[0], checkpoint, overwrite=overwrite)


def _identify_checkpoint(file: Path, named_tag: Tag | None) -> tuple[Checkpoint, list[Tag]]:
    """Return the checkpoint in `file`, and the tags that it can be."""
    checkpoint = read_checkpoint(file)
    if checkpoint.format is None:
        # No format recognises the file, so only its keys and shapes can be checked.
        if named_tag and not named_tag.source.omits_pretrained_parts:
            checkpoint = replace(checkpoint, format=named_tag.format)
            if named_tag.format is None:
                return checkpoint, [named_tag]
            with suppress(WeightsError, LookupError):
                loading.validate_tag_checkpoint(named_tag, checkpoint, file)
                return checkpoint, [named_tag]
        raise WeightsError(
            f"{file} is not a checkpoint of {' or '.join(FORMATS)} in its authors' layout; "
            "load other files with checkpoint_path"
        )
    if tags := loading.find_matching_tags(checkpoint, file):
        return checkpoint, tags
    tag_names = ", ".join(tag.name for tag in loading.list_format_tags(checkpoint)) or "none"
    raise WeightsError(
        f"{file} contains {checkpoint.architecture}, but matches none of its published tags "
        f"({tag_names}); load it with checkpoint_path"
    )

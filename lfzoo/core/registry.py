"""The registry of architectures and their tags."""

import logging
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from importlib.metadata import entry_points
from typing import Any

from lfzoo.errors import LFZooTypeError, LFZooValueError, format_close_matches
from lfzoo.weights import Source, register_checkpoint_format
from lfzoo.weights.tags import TAGS, Tag, get_default_tag

ENTRY_POINT_GROUP = "lfzoo.models"

_FACTORIES: dict[str, Callable[..., Any]] = {}
_entry_points_loaded = False


def load_entry_points() -> None:
    """Import, once, the modules in which other installed packages register their models."""
    global _entry_points_loaded
    if _entry_points_loaded:
        return
    _entry_points_loaded = True  # first, because those modules may look up names themselves
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:  # a broken package must not disable the other models
            logging.getLogger("lfzoo").warning(
                "Skipped the models of %s, because importing it failed: %r",
                entry_point.value,
                error,
            )


def register_model[Factory: Callable[..., Any]](factory: Factory) -> Factory:
    """Register an architecture under its factory's name, for `create_model` and the commands.

    Args:
        factory: A function or class that takes `num_classes` and the model's other options as
            keywords, and returns a `LightFieldModel`.

    Returns:
        `factory`, so that this function can decorate it.
    """
    existing_factory = _FACTORIES.get(factory.__name__)
    # The same module may register a name again, as a notebook does when a cell is rerun.
    if existing_factory and existing_factory.__module__ != factory.__module__:
        raise LFZooValueError(
            f"{existing_factory.__module__} already registers {factory.__name__}; "
            "choose another name"
        )
    _FACTORIES[factory.__name__] = factory
    return factory


def register_tag(tag: Tag) -> Tag:
    """Register weights for `pretrained=True`. An architecture's first tag is its default.

    Args:
        tag: Such as `Tag("my_model.v1", LocalFile("my_run/best"))`.

    Returns:
        `tag`.
    """
    if not (isinstance(tag, Tag) and isinstance(tag.source, Source)):
        raise LFZooTypeError(
            'tag must be a Tag with a source, such as Tag("my_model.v1", LocalFile("v1.pth")), '
            f"got {tag!r}"
        )
    if not re.fullmatch(r"\w+\.[\w.-]+", tag.name):
        raise LFZooValueError(
            f"tag.name must be architecture.tag, such as my_model.v1, got {tag.name!r}"
        )
    if tag.architecture not in _FACTORIES:
        resolve_model_name(tag.architecture)  # loads the entry points, or raises
    existing_tag = TAGS.get(tag.name)
    if existing_tag and existing_tag.source != tag.source and is_built_in(tag.architecture):
        raise LFZooValueError(f"{tag.name} already names other weights; choose a new tag")
    if tag.format:
        register_checkpoint_format(tag.format)
    TAGS[tag.name] = tag
    return tag


def list_models(pattern: str = "*", pretrained: bool = False) -> list[str]:
    """List the architectures.

    Args:
        pattern: A wildcard pattern that their names must match.
        pretrained: Whether to list only those that have weights.

    Returns:
        Their names, sorted.
    """
    load_entry_points()
    return sorted(
        name
        for name in _FACTORIES
        if fnmatchcase(name, pattern) and (not pretrained or get_default_tag(name))
    )


def list_pretrained(pattern: str = "*") -> list[str]:
    """List the tags.

    Args:
        pattern: A wildcard pattern that the full name, or its architecture, must match.

    Returns:
        Names of the form `architecture.tag`, sorted.
    """
    load_entry_points()
    return sorted(
        name
        for name, tag in TAGS.items()
        if fnmatchcase(name, pattern) or fnmatchcase(tag.architecture, pattern)
    )


def is_registered(name: str) -> bool:
    """Return whether `name` is a registered `architecture` or `architecture.tag`."""
    load_entry_points()
    return name in _FACTORIES or name in TAGS


def is_built_in(architecture: str) -> bool:
    """Return whether lfzoo itself registers `architecture`."""
    return _FACTORIES[architecture].__module__.startswith("lfzoo.")


def resolve_model_name(name: str) -> tuple[Callable[..., Any], Tag | None]:
    """Return the factory and the tag for `name`; for a bare architecture, its default tag."""
    architecture = name.partition(".")[0]
    if not is_registered(name):
        all_names = list_pretrained() if "." in name else list_models()
        suggestions = format_close_matches(name, list_pretrained(architecture) or all_names)
        raise LFZooValueError(
            f"there is no model named {name!r}; the nearest are {suggestions}. `lfzoo list` shows "
            "all. For a saved model, pass its directory or hf-hub:OWNER/REPO. For a custom model, "
            "import the module that registers it (--import MODULE)"
        )
    return _FACTORIES[architecture], TAGS.get(name) or get_default_tag(architecture)

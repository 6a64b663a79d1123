"""UrbanLF's 14 classes, class name matching, and colour palettes."""

import colorsys
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from lfzoo.errors import LFZooTypeError, LFZooValueError, format_truncated_list

Colour = tuple[int, int, int]

IGNORE = 255
"""The label of a pixel whose class is unknown."""

URBANLF_COLOURS: dict[str, Colour] = {
    "bike": (168, 198, 168),
    "building": (198, 0, 0),
    "fence": (202, 154, 198),
    "others": (0, 0, 0),
    "person": (100, 198, 198),
    "pole": (198, 100, 0),
    "road": (52, 42, 198),
    "sidewalk": (154, 52, 192),
    "traffic sign": (198, 0, 168),
    "vegetation": (0, 198, 0),
    "vehicle": (198, 186, 90),
    "bridge": (108, 107, 161),
    "rider": (156, 200, 26),
    "sky": (158, 179, 202),
}
URBANLF_CLASSES = tuple(URBANLF_COLOURS)
(BIKE, BUILDING, FENCE, OTHERS, PERSON, POLE, ROAD, SIDEWALK, SIGN, VEGETATION, VEHICLE, BRIDGE,
 RIDER, SKY) = range(len(URBANLF_CLASSES))  # fmt: skip


def normalise_name(name: str) -> str:
    """Return the form in which class names are compared.

    Letter case, Unicode composition, and whether words are separated by spaces, underscores or
    hyphens are ignored: `Traffic_Sign` and `traffic sign` are one class.

    Args:
        name: A class name.
    """
    folded_name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_-]+", " ", folded_name).strip()


def match_names(names: Sequence[str], valid_names: Sequence[str]) -> list[int | None]:
    """Find classes by name, one to one.

    Args:
        names: The names to look up.
        valid_names: The names to search. An exact match is preferred. Otherwise the names are
            compared by `normalise_name`, provided that this is unambiguous in both lists.

    Returns:
        For each of `names`, its index in `valid_names`, or None.
    """
    keys = [normalise_name(name) for name in names]
    valid_keys = [normalise_name(name) for name in valid_names]
    indices: list[int | None] = []
    for name, key in zip(names, keys, strict=True):
        if name in valid_names:
            indices.append(valid_names.index(name))
        elif keys.count(key) == valid_keys.count(key) == 1:
            indices.append(valid_keys.index(key))
        else:
            indices.append(None)
    return indices


def get_default_class_names(class_count: int) -> tuple[str, ...]:
    """Return UrbanLF's names if `class_count` is 14, and numbered names otherwise.

    Args:
        class_count: The number of classes, from 1 to 255.
    """
    _validate_class_count(class_count)
    if class_count == len(URBANLF_CLASSES):
        return URBANLF_CLASSES
    return tuple(f"class {index}" for index in range(class_count))


def create_palette(class_names: Sequence[str]) -> list[Colour]:
    """Return a colour for each class: UrbanLF's for its names, and distinct hues for the others.

    Args:
        class_names: The classes, in label order.
    """
    return [
        URBANLF_COLOURS.get(name) or _generate_colour(index)
        for index, name in enumerate(class_names)
    ]


def validate_class_names(class_names: Sequence[str]) -> tuple[str, ...]:
    """Return `class_names` as a tuple.

    Args:
        class_names: 1 to 255 distinct, non-empty strings.
    """
    is_list = isinstance(class_names, Iterable) and not isinstance(class_names, str)
    names = tuple(class_names) if is_list else ()
    if not is_list or not all(isinstance(name, str) and name for name in names):
        raise LFZooTypeError(
            f"class_names must be a list of class names (non-empty strings), got {class_names!r}"
        )
    _validate_class_count(len(names))
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise LFZooValueError(
            f"class_names must be distinct, but {format_truncated_list(duplicates)} is repeated"
        )
    return tuple(map(str, names))


def validate_colours(colours: Iterable[Iterable[int]], class_count: int) -> tuple[Colour, ...]:
    """Return `colours` as tuples.

    Args:
        colours: One (red, green, blue) in 0..255 for each class.
        class_count: The expected number of colours.
    """
    try:
        triples = tuple((r, g, b) for r, g, b in (map(operator.index, rgb) for rgb in colours))
    except (TypeError, ValueError):
        triples = ()
    if len(triples) != class_count or not all(0 <= min(rgb) <= max(rgb) <= 255 for rgb in triples):
        raise LFZooValueError(
            f"expected {class_count} colours as (red, green, blue), integers in 0..255, "
            f"got {colours!r}"
        )
    return triples


def _generate_colour(index: int) -> Colour:
    """Step the hue by the golden ratio, so that adjacent indices differ clearly."""
    red, green, blue = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.8, 1 - index % 3 * 0.2)
    return round(red * 255), round(green * 255), round(blue * 255)


def _validate_class_count(class_count: int) -> None:
    if not isinstance(class_count, int) or not 1 <= class_count <= IGNORE:
        raise LFZooValueError(f"a model has 1 to {IGNORE} classes, got {class_count!r}")

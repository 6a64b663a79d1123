"""Map the values of label files to classes, with one encoding for all files of one type."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from lfzoo.classes import IGNORE, Colour, normalise_name
from lfzoo.data.class_lists import BACKGROUND_NAMES, IGNORE_NAME, ClassEntry, ClassList
from lfzoo.data.label_maps import (
    BLACK,
    INTERPOLATION_HINT,
    OUTSIDE_REGIONS,
    OUTSIDE_STROKES,
    TRANSPARENT,
    WHITE,
    LabelMap,
    pack_colour,
)
from lfzoo.errors import LFZooValueError, format_truncated_list

_ID_HINT = "start each line of the class list with the id that the label files store"
_logger = logging.getLogger("lfzoo")


@dataclass(frozen=True)
class Encoding:
    """One interpretation of label files.

    Attributes:
        description: The interpretation in words, for the dataset's summary.
        attribute: The list of `LabelMap` that is interpreted.
        table: The class index of each value. Names are normalised.
    """

    description: str
    attribute: Literal["ids", "colours", "palette_indices", "names"]
    table: Mapping[Any, int]

    def get_values(self, label_map: LabelMap) -> list[Any]:
        """Return the distinct values of `label_map`, or `[None]` if it has none of this type."""
        values = getattr(label_map, self.attribute) or [None]
        return list(map(normalise_name, values)) if self.attribute == "names" else values

    def find_unlisted_values(self, label_map: LabelMap) -> list[Any]:
        """Return the values of `label_map` that belong to no class."""
        return [value for value in self.get_values(label_map) if value not in self.table]

    def can_decode(self, label_maps: Iterable[LabelMap]) -> bool:
        """Return whether every value of `label_maps` is in the table."""
        return not any(map(self.find_unlisted_values, label_maps))

    def get_class_indices(self, label_map: LabelMap) -> list[int]:
        """Return the class index of each distinct value of `label_map`."""
        if unlisted_values := self.find_unlisted_values(label_map):
            raise LFZooValueError(
                f"{label_map.source} contains {format_truncated_list(unlisted_values)}, but the "
                f"dataset's labels are {self.description}; save it in the same way"
            )
        return [self.table[value] for value in self.get_values(label_map)]


def select_encodings(label_maps: Iterable[LabelMap], class_list: ClassList) -> dict[str, Encoding]:
    """Return the encoding of each file type.

    Args:
        label_maps: The labels of all splits.
        class_list: The dataset's classes.

    Raises:
        ValueError: If a value belongs to no class, or the files allow two interpretations.
    """
    groups: dict[str, list[LabelMap]] = defaultdict(list)
    for label_map in label_maps:
        groups[label_map.file_type].append(label_map)
    return {file_type: _select_encoding(group, class_list) for file_type, group in groups.items()}


def collect_annotated_classes(label_maps: Sequence[LabelMap]) -> ClassList:
    """Return the classes of annotations that have no class list.

    Args:
        label_maps: LabelMe or CVAT annotations.

    Returns:
        CVAT's declared labels, then the other names in alphabetical order. A background class
        comes first, unless the annotations are strokes of several classes.
    """
    colours = {name: rgb for item in label_maps for name, rgb in item.declared_colours.items()}
    drawn_names = {name for label_map in label_maps for name in label_map.names or ()}
    spellings: dict[str, str] = {}
    for name in [*colours, *sorted(drawn_names - {OUTSIDE_REGIONS, OUTSIDE_STROKES})]:
        spellings.setdefault(normalise_name(name), name)
    spellings.pop(normalise_name(IGNORE_NAME), None)
    background_names = [spellings.pop(key) for key in BACKGROUND_NAMES if key in spellings]
    is_sparse = len(spellings) > 1 and any(label_map.stroke_names for label_map in label_maps)
    if not background_names and not is_sparse:
        background_names = ["_background_"]
    names = ClassList.from_names([*background_names, *spellings.values()]).names
    return ClassList(tuple(ClassEntry(name, i, colours.get(name)) for i, name in enumerate(names)))


def build_id_encoding(class_list: ClassList) -> Encoding:
    """Return the encoding by the ids of `class_list`. 255 is unknown unless it is listed."""
    table = {IGNORE: IGNORE} | {entry.id: IGNORE for entry in class_list.entries}
    table |= {entry.id: index for index, entry in enumerate(class_list.classes)}
    description = f"class ids from {class_list.classes[0].id}"
    if unknown_ids := [value for value in sorted(table) if table[value] == IGNORE and value >= 0]:
        description += f", {format_truncated_list(unknown_ids)} for unknown"
    return Encoding(description, "ids", table | {TRANSPARENT: class_list.background_index})


def _build_colour_encoding(class_list: ClassList) -> Encoding:
    table = {WHITE: IGNORE, TRANSPARENT: class_list.background_index}
    table |= {pack_colour(entry.colour): IGNORE for entry in class_list.entries if entry.colour}
    table |= {pack_colour(colour): index for index, colour in enumerate(class_list.colours)}
    description = "the class list's colours" if class_list.has_colours else "lfzoo's class colours"
    if table[WHITE] == IGNORE:
        description += ", white for unknown"
    return Encoding(description, "colours", table)


def _build_name_encoding(label_maps: Sequence[LabelMap], class_list: ClassList) -> Encoding:
    background_index = class_list.background_index
    table = {"background": background_index, normalise_name(IGNORE_NAME): IGNORE}
    table |= {normalise_name(name): index for index, name in enumerate(class_list.names)}
    stroke_keys = {normalise_name(name) for item in label_maps for name in item.stroke_names}
    # Strokes of a single class trace thin objects, such as cracks. Strokes of several classes,
    # or of the background, are samples, and imply nothing about the other pixels.
    undrawn_index = background_index if stroke_keys.isdisjoint(BACKGROUND_NAMES) else IGNORE
    table[OUTSIDE_REGIONS] = undrawn_index
    table[OUTSIDE_STROKES] = undrawn_index if len(stroke_keys) < 2 else IGNORE

    undrawn_name = "unknown" if undrawn_index == IGNORE else class_list.names[undrawn_index]
    description = f"class names, {undrawn_name} outside the shapes"
    if table[OUTSIDE_STROKES] != undrawn_index:
        description += ", but unknown in files with only lines and points"
    for label_map in label_maps:
        if unlisted := [n for n in label_map.names or () if normalise_name(n) not in table]:
            raise LFZooValueError(
                f"{label_map.source} has the labels {format_truncated_list(map(repr, unlisted))}, "
                f"but the classes are {format_truncated_list(class_list.names)}; correct the "
                "name, or add it to the class list"
            )
    return Encoding(description, "names", table)


def _select_encoding(label_maps: Sequence[LabelMap], class_list: ClassList) -> Encoding:
    if label_maps[0].names:
        return _build_name_encoding(label_maps, class_list)
    encoding = _select_raster_encoding(label_maps, class_list)
    # If the background is painted on a transparent layer, transparency is not the background.
    for label_map in label_maps:
        values = encoding.get_values(label_map)
        painted_classes = {encoding.table[value] for value in values if value != TRANSPARENT}
        if TRANSPARENT in values and class_list.background_index in painted_classes:
            return replace(encoding, table={**encoding.table, TRANSPARENT: IGNORE})
    return encoding


def _select_raster_encoding(label_maps: Sequence[LabelMap], class_list: ClassList) -> Encoding:
    colour_encoding = _build_colour_encoding(class_list)
    id_encoding = build_id_encoding(class_list)
    colours = _collect_values(label_maps, colour_encoding)
    ids = _collect_values(label_maps, id_encoding)
    is_white_listed = any(
        entry.id == IGNORE or entry.colour == (255, 255, 255) for entry in class_list.entries
    )
    if ids == {0, IGNORE} and not is_white_listed:
        return _build_mask_encoding(label_maps, class_list)
    # Black and white occur in any palette, so they are no evidence for undeclared colours.
    has_class_colours = class_list.has_colours or colours - {BLACK, WHITE}
    if has_class_colours and colour_encoding.can_decode(label_maps):
        return colour_encoding
    if id_encoding.can_decode(label_maps):
        _validate_edges(label_maps)
    elif label_maps[0].palette_indices and _has_fixed_palette(label_maps, class_list):
        id_encoding = replace(id_encoding, attribute="palette_indices")
    elif None in ids:
        raise _create_unlisted_colour_error(label_maps, class_list)
    _validate_ids(label_maps, id_encoding, class_list)
    return id_encoding


def _collect_values(label_maps: Sequence[LabelMap], encoding: Encoding) -> set[Any]:
    return {value for item in label_maps for value in encoding.get_values(item)} - {TRANSPARENT}


def _list_palette_entries(label_maps: Sequence[LabelMap]) -> set[tuple[int, int]]:
    """Return the pairs of palette index and colour that are in use."""
    return {
        (index, colour)
        for label_map in label_maps
        for index, colour in zip(
            label_map.palette_indices or (), label_map.colours or (), strict=False
        )
        if colour != TRANSPARENT
    }


def _build_mask_encoding(label_maps: Sequence[LabelMap], class_list: ClassList) -> Encoding:
    names = class_list.names
    declared_colours: list[Colour | None] = [entry.colour for entry in class_list.classes]
    # If palette index 0 is white, either colour could be the first class.
    is_inverted = (0, WHITE) in _list_palette_entries(label_maps)
    if len(names) != 2 or (is_inverted and (0, 0, 0) not in declared_colours):
        raise LFZooValueError(
            f"{label_maps[0].source} and all labels of its type are black and white, which could "
            f"mean any of the classes {format_truncated_list(names)}; declare the colours in the "
            f"class list, as in 'ground 0 0 0' and 'object 255 255 255' or "
            f"'{IGNORE_NAME} 255 255 255'"
        )
    black_index, white_index = (1, 0) if declared_colours[1] == (0, 0, 0) else (0, 1)
    description = f"black for {names[black_index]}, white for {names[white_index]}"
    return Encoding(
        description, "ids", {0: black_index, TRANSPARENT: black_index, IGNORE: white_index}
    )


def _has_fixed_palette(label_maps: Sequence[LabelMap], class_list: ClassList) -> bool:
    """Return whether all palettes agree, and show no class's colour at another class's index."""
    entries = _list_palette_entries(label_maps)
    colour_table = _build_colour_encoding(class_list).table
    id_table = build_id_encoding(class_list).table
    has_conflict = any(
        colour in colour_table and colour_table[colour] != id_table.get(index)
        for index, colour in entries
        if colour not in (BLACK, WHITE)
    )
    return len(entries) == len(dict(entries)) and not has_conflict


def _create_unlisted_colour_error(
    label_maps: Sequence[LabelMap], class_list: ClassList
) -> LFZooValueError:
    encoding = _build_colour_encoding(class_list)
    invalid_maps = [item for item in label_maps if encoding.find_unlisted_values(item)]
    label_map = next((item for item in invalid_maps if not item.ids), None)
    if label_map is None:
        colour_map = next(item for item in label_maps if not item.ids)
        return LFZooValueError(
            f"{colour_map.source} contains class colours, but {invalid_maps[0].source} contains "
            "grey levels; save all labels in the same way"
        )
    pixel_counts = dict(zip(encoding.get_values(label_map), label_map.pixel_counts, strict=True))
    colours = sorted(encoding.find_unlisted_values(label_map), key=lambda c: -pixel_counts[c])
    descriptions = (f"#{colour:06x} ({pixel_counts[colour]} pixels)" for colour in colours)
    hint = "add the class" if class_list.has_colours else "declare each class's colour"
    return LFZooValueError(
        f"{label_map.source} contains the colours {format_truncated_list(descriptions, 4)}, which "
        f"belong to no class; {hint} in the class list, or add the line "
        f"'{IGNORE_NAME} #{colours[0]:06x}'. If they lie along edges, {INTERPOLATION_HINT}"
    )


def _validate_edges(label_maps: Sequence[LabelMap]) -> None:
    if sources := [label_map.source for label_map in label_maps if label_map.is_blurred]:
        raise LFZooValueError(
            f"{format_truncated_list(sources, 2)}: most edges pass through the ids between their "
            f"two classes, as after blurring or JPEG; {INTERPOLATION_HINT}. If these are real "
            "outlines, save the labels as palette images or in their class colours"
        )
    if scattered_maps := [label_map for label_map in label_maps if label_map.scattered_ids]:
        _logger.warning(
            "%s: the ids %s occur only as scattered pixels, as after interpolation or JPEG "
            "(%d such files); unless that is intended, %s",
            scattered_maps[0].source,
            format_truncated_list(scattered_maps[0].scattered_ids),
            len(scattered_maps),
            INTERPOLATION_HINT,
        )


def _validate_ids(
    label_maps: Sequence[LabelMap], encoding: Encoding, class_list: ClassList
) -> None:
    classes = class_list.classes
    for label_map in label_maps:
        if unlisted_ids := encoding.find_unlisted_values(label_map):
            hint = INTERPOLATION_HINT if label_map.is_blurred else _ID_HINT
            raise LFZooValueError(
                f"{label_map.source} contains the ids {format_truncated_list(unlisted_ids)}, but "
                f"the {len(classes)} classes have the ids {classes[0].id} to {classes[-1].id}, "
                f"with {IGNORE} for unknown; {hint}. If {unlisted_ids[0]} means unknown, add the "
                f"line '{unlisted_ids[0]} {IGNORE_NAME}' to a list with ids"
            )
    id_sets = [set(encoding.get_values(label_map)) for label_map in label_maps]
    masks = [item for item, ids in zip(label_maps, id_sets, strict=True) if ids == {0, IGNORE}]
    is_255_unknown = any(entry.id == IGNORE for entry in class_list.entries) or any(
        IGNORE in ids and ids - {0, IGNORE} for ids in id_sets
    )
    if masks and len(classes) == 2 and not is_255_unknown:
        raise LFZooValueError(
            f"{masks[0].source} is black and white, but other labels store {classes[1].id} for "
            f"{classes[1].name}; save all in the same way. If white means unknown, {_ID_HINT}, "
            f"and add the line '{IGNORE} {IGNORE_NAME}'"
        )
    if classes[0].id == 0 and not any(ids & {0, TRANSPARENT} for ids in id_sets):
        _logger.warning(
            "no pixel of the %s has the id 0, the class %r; if the labels count from 1, %s",
            label_maps[0].file_type,
            classes[0].name,
            _ID_HINT,
        )

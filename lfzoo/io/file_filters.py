"""Distinguish views and scenes from sidecar files: labels, disparity maps and previews."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePath

from lfzoo.errors import LFZooOSError
from lfzoo.io.arrays import ARRAY_SUFFIXES
from lfzoo.io.filename_patterns import (
    get_direction_template,
    get_number_template,
    has_rows_and_columns,
    split_camel_case,
)
from lfzoo.io.files import File
from lfzoo.io.images import IMAGE_SUFFIXES

RAW_SUFFIXES = (".lfr", ".lfp")
FILE_SUFFIXES = (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES, *RAW_SUFFIXES, ".zip")

_NEUTRAL_WORDS = (
    "map",
    "maps",
    "stack",
    "view",
    "views",
    "images",
    "viz",
    "colour",
    "color",
    "oavc",
)
_SIDECAR_WORD = re.compile(
    r"label(s|l?ed|ids?|map)?|disp(arity|arities|map)?|depth(s|maps?)|thumb(s|nails?)?|previews?"
    r"|overlays?|refocus(s?ed|ing)?|focal(stack)?|allinfocus|gt|groundtruth|segmentations?"
    r"|annotations?|objectids|confidence|calib(ration)?|poses|intrinsics"
)
# These can also be part of a scene's name, as in mask_shop.
_AMBIGUOUS_WORD = re.compile(r"depth|masks?|seg|normals?|focus(s?ed)?|flow|semantics?|epis?")


def list_visible_entries(directory: File) -> list[File]:
    """List a directory in natural order, without hidden files and macOS metadata.

    Args:
        directory: A directory on disk or in a zip archive.
    """
    try:
        entries: list[File] = list(directory.iterdir())
    except OSError as error:
        raise LFZooOSError(f"cannot list {directory}: {error}") from error

    def get_sort_key(file: File) -> tuple[list[str | int], str]:
        tokens = re.split(r"([0-9]+)", file.name)
        return [int(token) if index % 2 else token for index, token in enumerate(tokens)], file.name

    visible_entries = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    return sorted(visible_entries, key=get_sort_key)


def _split_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", split_camel_case(name))


def _count_sidecar_words(name: str) -> int:
    words = _split_words(PurePath(name).stem)
    return sum(bool(_SIDECAR_WORD.fullmatch(w) or _AMBIGUOUS_WORD.fullmatch(w)) for w in words)


def is_sidecar_file(name: str) -> bool:
    """Return whether a name suggests data derived from a light field, such as labels or depth.

    Args:
        name: A file name.
    """
    return _count_sidecar_words(name) > 0


def _has_unambiguous_word(name: str) -> bool:
    return any(map(_SIDECAR_WORD.fullmatch, _split_words(name)))


def _has_only_sidecar_words(name: str) -> bool:
    words = [word for word in _split_words(name) if word not in _NEUTRAL_WORDS]
    return bool(words) and all(map(is_sidecar_file, words))


def _get_stem(file: File) -> str:
    return (file.name if file.is_dir() else PurePath(file.name).stem).casefold()


def _is_image_file(file: File) -> bool:
    return file.name.lower().endswith(IMAGE_SUFFIXES) and not file.is_dir()


def is_raw_capture(file: File) -> bool:
    """Return whether a file is an undecoded Lytro capture.

    Args:
        file: Any file.
    """
    return file.name.lower().endswith(RAW_SUFFIXES)


def _can_be_scene(file: File) -> bool:
    if file.is_dir() or file.name.lower().endswith(FILE_SUFFIXES):
        return True
    return isinstance(file, Path) and not file.suffix and not os.path.exists(file)  # broken link


def classify_entries[Entry: File](files: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Select the entries of a directory that may each be a light field.

    Args:
        files: The directory's files and subdirectories.

    Returns:
        The scenes, and the entries that are excluded although they belong to no scene, such as
        `shop_preview.png` without a scene `shop`.
    """
    candidates = [file for file in files if _can_be_scene(file)]
    stems = {_get_stem(file) for file in candidates}
    # An image with the name of another scene is that scene's preview.
    preview_stems = {
        _get_stem(file) for file in candidates if not (_is_image_file(file) or is_raw_capture(file))
    }
    if any(file.name == "label_names.txt" for file in files):
        preview_stems.add("img")  # LabelMe's copy of the labelled view
    scenes, orphans = [], []
    for file in candidates:
        stem = _get_stem(file)
        if file.is_dir() or file.name.lower().endswith(".zip"):
            if re.search(r"[0-9]", stem) or not _has_only_sidecar_words(stem):
                scenes.append(file)
            elif not _has_unambiguous_word(stem):
                orphans.append(file)
        elif not is_sidecar_file(file.name):
            if not (_is_image_file(file) and stem in preview_stems):
                scenes.append(file)
        else:
            prefixes = {stem[: separator.start()] for separator in re.finditer(r"[-_. ]", stem)}
            if _has_only_sidecar_words(stem) or prefixes & stems:
                continue
            (orphans if _has_unambiguous_word(file.name) else scenes).append(file)
    return scenes, orphans


def is_grid_series(files: Sequence[File]) -> bool:
    """Return whether the names of a series contain a row index and a column index.

    Args:
        files: One result of `find_view_series`.
    """
    return has_rows_and_columns([file.name for file in files])


def _select_series(files: Iterable[File], get_template: Callable[[str], str]) -> list[list[File]]:
    """Group files by their template, and return the groups that are not sidecars."""
    groups: dict[str, list[File]] = defaultdict(list)
    for file in files:
        groups[get_template(file.name)].append(file)
    all_series = [group for template, group in groups.items() if len(group) > 1 and "#" in template]
    regular = [series for series in all_series if not is_sidecar_file(series[0].name)]
    # mask_1_1.png is a view of a mask, unless a regular series is a grid or is as long.
    ambiguous = [
        series
        for series in all_series
        if is_sidecar_file(series[0].name)
        and not _has_unambiguous_word(series[0].name)
        and not any(len(other) >= len(series) or is_grid_series(other) for other in regular)
        and is_grid_series(series)
    ]
    min_count = min((_count_sidecar_words(series[0].name) for series in ambiguous), default=0)
    selected = [s for s in ambiguous if _count_sidecar_words(s[0].name) == min_count] or regular
    if len(selected) <= 1:
        return selected
    max_length = max(map(len, selected))
    long_series = [series for series in selected if 3 * len(series) > max_length]
    return list(filter(is_grid_series, selected)) or long_series


def find_view_series(files: Iterable[File]) -> list[list[File]]:
    """Return each series of images that may be the views of a light field.

    Args:
        files: A directory's entries.

    Returns:
        Normally one series, and none if the directory contains no views.
    """
    images = [file for file in files if file.name.lower().endswith(IMAGE_SUFFIXES)]
    numbered_series = _select_series(images, get_number_template)
    return numbered_series or _select_series(images, get_direction_template)

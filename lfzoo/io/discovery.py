"""Find the light fields under some paths, and assign each a unique name."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath

from lfzoo.errors import LFZooError, LFZooValueError, format_truncated_list
from lfzoo.io.atomic import list_managed_files
from lfzoo.io.file_filters import (
    FILE_SUFFIXES,
    classify_entries,
    find_view_series,
    is_grid_series,
    list_visible_entries,
)
from lfzoo.io.sources import are_separate_scenes
from lfzoo.ops.rigs import Grid

_logger = logging.getLogger("lfzoo")


def _list_input_entries(directory: Path) -> list[Path]:
    """List a directory without the results that its manifest lists."""
    results = {PurePath(name).parts[0] for name in list_managed_files(directory, "result")}
    entries = list_visible_entries(directory)
    return [directory / entry.name for entry in entries if entry.name not in results]


def _select_scenes(directory: Path, files: Sequence[Path]) -> list[Path]:
    """Return the scenes among `files`, and log the excluded files that belong to no scene."""
    scenes, orphans = classify_entries(files)
    if not scenes and not orphans:
        orphans = [file for file in files if file.suffix.lower() in FILE_SUFFIXES]
    if orphans:
        names = format_truncated_list(file.name for file in orphans)
        _logger.warning("%s: skipped %s, named like labels or previews", directory, names)
    return scenes


def list_scenes(directory: Path) -> list[Path]:
    """List the scenes directly in a directory, in natural order, without opening them.

    Args:
        directory: Each of its entries is a scene: a directory, a zip archive, an array, a packed
            image or a photo.

    Returns:
        Their paths, including broken links and excluding labels and previews.
    """
    return _select_scenes(directory, _list_input_entries(directory))


def _contains_views(files: Sequence[Path], grid: Grid | None) -> bool:
    """Return whether the images among `files` are the views of one scene."""
    if grid == (1, 1):
        return False
    scenes, _ = classify_entries(files)
    for series in find_view_series(files):
        if not is_grid_series(series) and set(series).isdisjoint(scenes):
            continue  # the previews of the scenes
        with suppress(LFZooError):  # reading the scene reports a corrupt image
            if are_separate_scenes(series, grid):
                continue
        return True
    return False


def _walk_scenes(path: Path, grid: Grid | None, visited_paths: set[str]) -> Iterator[Path]:
    if os.path.exists(path) and os.path.realpath(path) in visited_paths:
        return  # a cycle of links, or a repeated path
    visited_paths.add(os.path.realpath(path))
    entries = None
    with suppress(LFZooError):  # reading the scene reports an empty or unreadable directory
        if os.path.isdir(path) and list_visible_entries(path):
            entries = _list_input_entries(path)
    if entries is None:
        yield path
    elif _contains_views(entries, grid):
        yield path
        for entry in classify_entries(entries)[0]:
            if entry.is_dir() and any(entry.glob("*")):
                yield from _walk_scenes(entry, grid, visited_paths)
            elif entry.suffix.lower() == ".zip":
                yield entry
    else:
        for entry in _select_scenes(path, entries):
            yield from _walk_scenes(entry, grid, visited_paths)


def _assign_unique_names(scenes: Sequence[Path]) -> dict[str, Path]:
    absolute_paths = [Path(os.path.abspath(scene)) for scene in scenes]
    stems = [path.name if os.path.isdir(path) else path.stem for path in absolute_paths]
    stems = [stem or "scene" for stem in stems]
    stem_counts = Counter(stem.casefold() for stem in stems)
    scenes_by_name: dict[str, Path] = {}
    used_names: set[str] = set()
    for scene, path, stem in zip(scenes, absolute_paths, stems, strict=True):
        base_name = stem if stem_counts[stem.casefold()] == 1 else f"{path.parent.name}_{stem}"
        name = base_name
        suffix_number = 1
        while name.casefold() in used_names:
            suffix_number += 1
            name = f"{base_name}_{suffix_number}"
        used_names.add(name.casefold())
        scenes_by_name[name] = scene
    return scenes_by_name


def find_scenes(input_paths: Sequence[Path], grid: Grid | None = None) -> dict[str, Path]:
    """Find each light field at or under some paths.

    Args:
        input_paths: Files and directories. One that contains no light field is returned as it is,
            so that reading it reports the cause.
        grid: The scenes' grid. Numbered images that each contain this grid are separate scenes,
            as are all photos with 1x1.

    Returns:
        Each scene's path, by a name that is unique on a case-insensitive file system.
    """
    visited_paths: set[str] = set()
    scenes: list[Path] = []
    for path in (Path(os.path.expanduser(path)) for path in input_paths):
        if os.path.realpath(path) not in visited_paths:
            scenes += list(_walk_scenes(path, grid, visited_paths)) or [path]
    return _assign_unique_names(scenes)


def get_result_directory(output_directory: Path, name: str, scene: Path) -> Path:
    """Return the directory for a scene's result.

    Args:
        output_directory: The directory of all results.
        name: The scene's name, from `find_scenes`.
        scene: The scene's path.

    Raises:
        ValueError: If it is the scene itself, where predictions would be read as ground truth.
    """
    directory = Path(os.path.expanduser(output_directory)) / name
    if os.path.realpath(directory) == os.path.realpath(scene):
        raise LFZooValueError(
            f"the result would be written into {scene} itself; choose another --output"
        )
    return directory

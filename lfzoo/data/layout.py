"""Find a dataset's splits and scenes, and then the label files of each scene."""

import logging
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath

from lfzoo.data.annotations import CvatImage, is_labelme_file, read_cvat_file
from lfzoo.data.class_lists import read_lines
from lfzoo.errors import LFZooValueError, format_truncated_list
from lfzoo.io.discovery import list_scenes
from lfzoo.io.file_filters import (
    find_view_series,
    is_grid_series,
    is_raw_capture,
    list_visible_entries,
)
from lfzoo.io.files import File, translate_read_errors
from lfzoo.io.images import IMAGE_SUFFIXES
from lfzoo.results.result_files import LABELS_FILE, list_result_files

_SPLIT_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test",),
}
_IMAGE_DIRECTORIES = ("images", "jpegimages")
_LABEL_DIRECTORIES = ("labels", "label", "masks", "annotations", "segmentationclass")
_VOC_DIRECTORY = re.compile(r"segmentation(class|object).*|imagesets")
_LABEL_SUFFIXES = tuple(dict.fromkeys([".png", *IMAGE_SUFFIXES, ".npy", ".json", ".xml"]))
"""In order of preference, where one directory has the same labels in several formats."""
_LABEL_STEM = re.compile(r"(?:(.+)[_.-])?labels?|(.+)[_.-]mask")
_MAX_DEPTH = 3
_logger = logging.getLogger("lfzoo")

type _Key = tuple[str, ...]
"""A normalised path, relative to the dataset's root and without a suffix."""


@dataclass(frozen=True)
class LabelFile:
    """A source of labels.

    Attributes:
        source: A file, or an image of a CVAT file.
        view_name: The lower-case name of the view that it is named after, or an empty string.
    """

    source: File | CvatImage
    view_name: str = ""

    @property
    def file(self) -> File:
        return self.source.file if isinstance(self.source, CvatImage) else self.source

    @property
    def suffix(self) -> str:
        return PurePath(self.file.name).suffix.lower()


@dataclass(frozen=True)
class SceneFiles:
    """A scene and all its label files.

    Attributes:
        path: Its directory or file.
        name: A name that is unique in its split.
        keys: The keys of `path`, and of each directory or file that it merely wraps.
        label_files: The labels of the scene, and of its views.
    """

    path: Path
    name: str
    keys: list[_Key]
    label_files: list[LabelFile] = field(default_factory=list)


def get_stem(filename: str) -> str:
    """Return `filename` in lower case and without its suffix."""
    return PurePath(filename).stem.lower()


def find_entry(directory: File, filenames: Sequence[str]) -> File | None:
    """Return the first of `filenames` that `directory` contains, in any letter case.

    Args:
        directory: A directory on disk or in a zip file.
        filenames: The names, in order of preference.
    """
    entries = {entry.name.lower(): entry for entry in list_visible_entries(directory)}
    return next((entries[name.lower()] for name in filenames if name.lower() in entries), None)


def find_split_directories(root: Path) -> dict[str, Path]:
    """Return the directory of each split, in `root` or in its image directory."""
    directories = {}
    for parent in (find_entry(root, _IMAGE_DIRECTORIES), root):
        for split, aliases in _SPLIT_ALIASES.items():
            entry = find_entry(parent, aliases) if parent and parent.is_dir() else None
            if isinstance(entry, Path) and entry.is_dir():
                directories[split] = entry
    return {split: directories[split] for split in _SPLIT_ALIASES if split in directories}


def find_dataset_scenes(root: Path, has_photos: bool) -> dict[str, list[SceneFiles]]:
    """Find the scenes of a dataset, and assign each label file to one of them.

    Args:
        root: The dataset's directory.
        has_photos: Whether each image is a scene, even where the names form a series.

    Returns:
        The scenes of each split, or all scenes under the key `""` if no split is declared.
    """
    split_directories = find_split_directories(root) or {"": root}
    searched_directories = [root]
    splits = {}
    for split, directory in split_directories.items():
        splits[split] = list(_iter_scenes(directory, root, has_photos, searched_directories))
        name_counts = Counter(scene.name.casefold() for scene in splits[split])
        if duplicates := [s.path for s in splits[split] if name_counts[s.name.casefold()] > 1]:
            raise LFZooValueError(
                f"the scenes {format_truncated_list(duplicates, 4)} have the same name; "
                "rename or remove one"
            )
    scenes = [scene for split_scenes in splits.values() for scene in split_scenes]
    _assign_external_labels(scenes, list(dict.fromkeys(searched_directories)), root)
    if "" in splits:
        return _read_voc_splits(root, scenes) or splits
    return splits


def is_validation_scene(scene: SceneFiles) -> bool:
    """Return whether `scene` validates in a dataset without declared splits.

    The checksum depends on the scene's own path alone. Unlike a hash, it selects exactly one in
    five of consecutively numbered scenes: `scene4`, `scene9`.
    """
    return sum("/".join(scene.keys[-1]).encode(errors="surrogateescape")) % 5 == 3


def iter_scene_directories(scene: File) -> Iterator[File]:
    """Yield the directory or zip file `scene`, and then each single subdirectory or zip file."""
    for _ in range(_MAX_DEPTH):
        if isinstance(scene, Path) and scene.suffix.lower() == ".zip" and scene.is_file():
            with translate_read_errors(scene, "a zip file"):
                scene = zipfile.Path(scene)
        if not scene.is_dir():
            return
        yield scene
        children = [
            entry
            for entry in list_visible_entries(scene)
            if (entry.name.lower().endswith(".zip") or entry.is_dir()) and not _is_reserved(entry)
        ]
        if len(children) != 1:
            return
        scene = children[0]


def select_label_file(label_files: Sequence[LabelFile]) -> LabelFile | None:
    """Return the one label file of a view, if it has any.

    Args:
        label_files: The candidates. Of several formats in one directory, the first of
            `_LABEL_SUFFIXES` is used.

    Raises:
        ValueError: If that leaves more than one.
    """
    files = sorted(label_files, key=lambda label_file: _LABEL_SUFFIXES.index(label_file.suffix))
    if not files:
        return None
    selected, *others = files
    directory = PurePath(str(selected.file)).parent
    for other in others:
        if other.suffix == selected.suffix or PurePath(str(other.file)).parent != directory:
            raise LFZooValueError(
                f"{selected.source} and {other.source} label the same scene; remove one"
            )
    return selected


def _is_reserved(entry: File) -> bool:
    """Return whether `entry` is a directory of labels or of VOC's other data."""
    name = entry.name.lower()
    return (name in _LABEL_DIRECTORIES or bool(_VOC_DIRECTORY.fullmatch(name))) and entry.is_dir()


def _create_key(directory_names: Sequence[str]) -> _Key:
    splits = {alias: split for split, aliases in _SPLIT_ALIASES.items() for alias in aliases}
    names = (name.lower() for name in directory_names)
    return tuple(splits.get(name, name) for name in names if name not in _IMAGE_DIRECTORIES)


def _get_scene_name(path: Path) -> str:
    return path.name if path.is_dir() else path.stem


def _list_candidates(directory: Path) -> list[Path]:
    """Return the entries of `directory` that are scenes or groups of scenes."""
    return [path for path in list_scenes(directory) if not _is_reserved(path)]


def _unwrap_scene(path: Path, has_photos: bool, depth: int = 0) -> list[Path] | None:
    """Return `path` and the single entries nested in it, or None if it groups several scenes."""
    if not path.is_dir() or depth > _MAX_DEPTH:
        return [path]
    entries = list_visible_entries(path)
    if not has_photos and find_view_series(entries):
        return [path]
    candidates = _list_candidates(path)
    containers = [entry for entry in candidates if entry.suffix.lower() not in IMAGE_SUFFIXES]
    # An image next to a directory of views or an array is its preview.
    children = [entry for entry in containers if not is_raw_capture(entry)] or candidates
    nested_paths: list[Path] | None = None if children else []
    if len(children) == 1:
        nested_paths = _unwrap_scene(children[0], has_photos, depth + 1)
    if nested_paths is not None:
        return [path, *nested_paths]
    has_own_labels = any(get_stem(e.name) in ("label", "labels") and e.is_file() for e in entries)
    return [path] if has_own_labels else None


def _iter_scenes(
    directory: Path,
    root: Path,
    has_photos: bool,
    searched_directories: list[Path],
    group_names: tuple[str, ...] = (),
) -> Iterator[SceneFiles]:
    """Yield the scenes under `directory`, and append each group to `searched_directories`."""
    searched_directories.append(directory)
    for path in _list_candidates(directory):
        if path.suffix.lower() == ".zip" and path.with_suffix("").is_dir():
            _logger.warning("%s: reading the directory of that name instead", path)
            continue
        names = (*group_names, _get_scene_name(path))
        is_image_directory = (
            not group_names
            and path.name.lower() in _IMAGE_DIRECTORIES
            and not any(map(is_grid_series, find_view_series(list_visible_entries(path))))
        )
        nested_paths = None if is_image_directory else _unwrap_scene(path, has_photos)
        if nested_paths is None and len(group_names) < _MAX_DEPTH:
            yield from _iter_scenes(path, root, has_photos, searched_directories, names)
            continue
        keys = [
            (*_create_key(nested.parent.relative_to(root).parts), _get_scene_name(nested).lower())
            for nested in nested_paths or [path]
        ]
        label_files = _find_internal_labels(path, {key[-1] for key in keys})
        yield SceneFiles(path, "_".join(names), keys, label_files)


def _iter_label_sources(
    directory: File, is_label_directory: bool = False
) -> Iterator[tuple[PurePosixPath, File | CvatImage]]:
    """Yield the labels in `directory`, each with the relative path that it is named after."""
    entries = list_visible_entries(directory)
    if isinstance(directory, Path) and directory / LABELS_FILE in entries:
        predictions = list_result_files(directory)
        entries = [entry for entry in entries if entry not in predictions]
    for entry in entries:
        path = PurePosixPath(entry.name)
        suffix = path.suffix.lower()
        if suffix == ".xml":
            yield from ((image.path, image) for image in read_cvat_file(entry))
        elif suffix == ".json":
            if path.stem.lower() in ("label", "labels") or is_labelme_file(entry):
                yield path, entry
        elif suffix in _LABEL_SUFFIXES:
            if is_label_directory or _LABEL_STEM.fullmatch(path.stem.lower()):
                yield path, entry
        elif is_label_directory and entry.is_dir():
            for nested_path, source in _iter_label_sources(entry, is_label_directory=True):
                yield path / nested_path, source


def _iter_label_directories(directory: File) -> Iterator[tuple[PurePosixPath, File | CvatImage]]:
    for entry in list_visible_entries(directory):
        if entry.name.lower() in _LABEL_DIRECTORIES and entry.is_dir():
            yield from _iter_label_sources(entry, is_label_directory=True)


def _strip_label_suffix(stem: str) -> str:
    """Return `5_5` for `5_5_label` and `5_5_mask`, and an empty string for `label`."""
    match = _LABEL_STEM.fullmatch(stem)
    if not match:
        return stem
    return match[1] or match[2] or ""


def _find_internal_labels(scene: Path, scene_names: set[str]) -> list[LabelFile]:
    """Return the labels inside the directory or zip file `scene`."""
    for directory in iter_scene_directories(scene):
        # Among views, `*_mask.png` is something else, such as the valid pixels of a view.
        sources = [
            (path, source)
            for path, source in _iter_label_sources(directory)
            if not path.name.lower().endswith("mask.png")
        ]
        label_files = []
        for path, source in sources or _iter_label_directories(directory):
            name = _strip_label_suffix(path.stem.lower())
            label_files.append(LabelFile(source, "" if name in scene_names else name))
        if label_files:
            return label_files
    return []


def _assign_external_labels(scenes: list[SceneFiles], directories: list[Path], root: Path) -> None:
    """Append each label in `directories` to the scene that it is named after."""
    # A label may omit the leading directories between its own directory and the scene.
    index: dict[tuple[_Key, _Key], dict[Path, SceneFiles]] = defaultdict(dict)
    scenes_by_key = {key: scene for scene in scenes for key in scene.keys}
    for key, scene in scenes_by_key.items():
        for start in range(len(key)):
            for base_length in range(start + 1):
                index[key[:base_length], key[start:]][scene.path] = scene

    unassigned_sources = []
    for directory in directories:
        base = _create_key(directory.relative_to(root).parts)
        for path, source in [*_iter_label_sources(directory), *_iter_label_directories(directory)]:
            parents = _create_key(path.parent.parts)
            stem = path.stem.lower()
            name = _strip_label_suffix(stem)
            options = [((*parents, stem), ""), ((*parents, name), ""), (parents, name)]
            # An upload to CVAT may include the directory that the export was unpacked in.
            if parents[:1] == _create_key([directory.resolve().name]):
                options += [(key[1:], view_name) for key, view_name in options]
            for key, view_name in options:
                exact_match = scenes_by_key.get(base + key)
                matches = [exact_match] if exact_match else [*index.get((base, key), {}).values()]
                if len(matches) > 1:
                    raise LFZooValueError(
                        f"{source} matches several scenes "
                        f"({format_truncated_list(scene.path for scene in matches)}); store each "
                        "label under its scene's path, as in labels/train/<scene>.png"
                    )
                if matches:
                    if matches[0].path != source:  # A photo may be named "face_mask.png".
                        matches[0].label_files.append(LabelFile(source, view_name))
                    break
            else:
                unassigned_sources.append(source)
    if unassigned_sources:
        _logger.warning(
            "%s: these labels match no scene: %s (for separate photos in a subdirectory, pass "
            "grid=(1, 1) or --grid 1x1)",
            root,
            format_truncated_list(unassigned_sources, 3),
        )


def _read_voc_splits(root: Path, scenes: list[SceneFiles]) -> dict[str, list[SceneFiles]]:
    """Return the splits that `ImageSets/Segmentation` lists, if it has `train` and `val`."""
    directory = root / "ImageSets" / "Segmentation"
    splits = {}
    for split, aliases in _SPLIT_ALIASES.items() if directory.is_dir() else ():
        if file := find_entry(directory, [f"{alias}.txt" for alias in aliases]):
            keys = {_create_key(line.text.strip().split("/")) for line in read_lines(file)}
            keys |= {key[:-1] for key in keys}  # A line may name a view of the scene.
            splits[split] = [scene for scene in scenes if not keys.isdisjoint(scene.keys)]
    return splits if splits.keys() >= {"train", "val"} else {}

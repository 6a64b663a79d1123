"""Directories of scenes, UrbanLF or a user's own, as torch datasets."""

from __future__ import annotations

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor

from lfzoo.classes import IGNORE, match_names
from lfzoo.core import LightFieldModel
from lfzoo.core.inference import estimate_input_disparity
from lfzoo.data import layout
from lfzoo.data.base import Scenes, remap_labels
from lfzoo.data.class_lists import CLASS_LIST_FILENAMES, ClassList, read_class_list
from lfzoo.data.digests import compute_content_digest, describe_bytecode, list_file_stats
from lfzoo.data.encodings import (
    build_id_encoding,
    collect_annotated_classes,
    select_encodings,
)
from lfzoo.data.label_maps import LabelMap, read_colour_labels, read_label_map
from lfzoo.data.layout import LabelFile, SceneFiles
from lfzoo.data.transforms import Sample, Transform
from lfzoo.data.urbanlf import URBANLF_CLASS_LIST, has_urbanlf_filenames, has_urbanlf_ids
from lfzoo.errors import (
    LFZooFileNotFoundError,
    LFZooTypeError,
    LFZooValueError,
    format_truncated_list,
)
from lfzoo.io.atomic import write_atomically
from lfzoo.io.disparity_maps import DISPARITY_SUFFIXES, read_disparity
from lfzoo.io.lazy_views import StoredViews
from lfzoo.io.reader import open_views, resolve_orientation
from lfzoo.ops.disparity import ESTIMATOR_VERSION
from lfzoo.ops.orientation import Orientation
from lfzoo.ops.views import CENTRE, Offset, Views, list_grid_offsets
from lfzoo.weights.hub import get_cache_directory

SPLITS = ("train", "val", "test", "train+val")

_DISPARITY_STEMS = {"authors": "disparity_OAVC", "truth": "disparity"}
_ORIENTATION_SCENE_COUNT = 5
_COORDINATES = re.compile(r"\d+_\d+")
_logger = logging.getLogger("lfzoo")


class DatasetOptions(TypedDict, total=False):
    """The keywords of `open_dataset`, `UrbanLF` and `SceneFolder`.

    Attributes:
        views: The offsets of the views to decode, usually `model.views`.
        transform: An `Augmentation`, or any function from `Sample` to `Sample`.
        grid: As for `read_light_field`.
        centre: The row and column, from 0, of the labelled view.
        orientation: As for `read_light_field`. `auto` measures one for the whole dataset.
    """

    views: Sequence[Offset] | None
    transform: Transform | None
    grid: tuple[int, int] | None
    centre: tuple[int, int] | None
    orientation: str | Orientation


@dataclass(frozen=True)
class _Scene:
    """A scene, with the file and the content of its centre view's labels."""

    files: SceneFiles
    name: str
    label_file: LabelFile | None = None
    label_map: LabelMap | None = None

    @property
    def path(self) -> Path:
        return self.files.path


class LightFieldDataset(Scenes):
    """One split of a directory of scenes. The arguments are those of `open_dataset`.

    Label files are read once and held compressed. Views are decoded on demand.

    Attributes:
        root: The dataset's directory.
        split: The split's name.
        grid: The rows and columns that the views span.
        orientation: The correction of the stored view order, which is the same for all scenes.
    """

    _is_urbanlf: bool | None = None
    """None recognises UrbanLF by its files, unless classes are declared."""

    def __init__(
        self,
        root: str | Path,
        split: str = "train",
        class_names: Sequence[str] | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        if unknown_options := options.keys() - DatasetOptions.__annotations__.keys():
            raise LFZooTypeError(
                f"a dataset has no option {format_truncated_list(sorted(unknown_options))}; "
                f"expected {', '.join(DatasetOptions.__annotations__)}"
            )
        self.root = Path(root).expanduser()
        if not self.root.is_dir():
            raise LFZooFileNotFoundError(
                f"{self.root} is not a directory; pass the directory that contains train/ and val/"
            )
        self.centre = options.get("centre")
        self.wanted = _validate_offsets(options.get("views"))
        self.transform = options.get("transform")
        self._requested_grid = options.get("grid")
        self._grid_cache: dict[Path, tuple[int, int]] = {}
        self._views_cache: dict[Path, StoredViews] = {}
        self._default_colour_class: int | None = None

        has_photos = np.array_equal(self._requested_grid or (), (1, 1))
        splits = layout.find_dataset_scenes(self.root, has_photos)
        if not any(splits.values()):
            raise LFZooFileNotFoundError(
                f"{self.root} contains no scenes; add a directory of views for each to train/"
            )
        self._resolve_geometry(next(filter(None, splits.values())), options.get("orientation"))
        self._read_labels(splits, class_names)
        if class_names is not None and tuple(class_names) != self.class_names:
            vars(self).update(vars(self.with_classes(class_names)))
        self._select_split(split)

    def __str__(self) -> str:
        return f"the {self.split} split of {self.root}"

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_views_cache": {}}

    def __getitem__(self, index: int) -> tuple[Tensor | Views, Tensor | None]:
        sample = self.load_sample(index)
        if self.wanted or list(self.offsets) != list_grid_offsets(self.grid):
            return sample.views, sample.labels
        lf = sample.views.pixels[0].unflatten(0, self.grid)
        return lf, sample.labels if self.labelled or self.transform else None

    @property
    def scenes(self) -> list[Path]:
        """The directory or file of each scene."""
        return [scene.path for scene in self._items]

    @property
    def has_automatic_split(self) -> bool:
        """Whether the dataset declares no splits, so that each scene's name determines its own."""
        return "" in self._splits

    def open_split(self, split: str, *, by_position: bool = False) -> Self:
        """Return another split, without reading the labels or measuring the orientation again.

        Args:
            split: As for `open_dataset`.
            by_position: If no split is declared, let every fifth labelled scene validate, as in
                the runs that lfzoo 0.1 and 0.2 stored.
        """
        dataset = self._copy_with()
        dataset._select_split(split, by_position)
        return dataset

    def get_scene_name(self, index: int) -> str:
        return str(self._items[index].name)

    def views(self, index: int, offsets: Sequence[Offset] | None = None) -> Views:
        return self._open_validated(self._items[index]).read(offsets, self.orientation, self.centre)

    def labels(self, index: int) -> Tensor:
        scene = self._items[index]
        if not scene.label_map:
            raise LFZooValueError(f"{scene.path} has no labels")
        default_class = self._default_colour_class
        if default_class is None or not scene.path.is_dir():
            return self._decode_labels(scene.label_map)
        if file := layout.find_entry(scene.path, ["label.png"]):
            labels = read_colour_labels(file, URBANLF_CLASS_LIST.colours, default_class)
            return remap_labels(torch.from_numpy(labels), self._lookup_table)
        return self._decode_labels(scene.label_map)

    def load(
        self, index: int, offsets: Sequence[Offset] | None, disparity: Tensor | None = None
    ) -> Sample:
        views = self.views(index, offsets)
        labels = self.labels(index) if self.labelled else torch.full(views.size, IGNORE)
        _validate_size(self._items[index].path, "labels", labels.shape, views.size)
        return Sample(views, labels, disparity)

    def load_view_labels(self, index: int) -> dict[Offset, Tensor]:
        scene = self._items[index]
        if not scene.label_file:
            return {}
        view_labels = {}
        for offset, label_files in self._group_label_files(scene.files).items():
            files = [f for f in label_files if f.view_name and f.suffix == scene.label_file.suffix]
            if label_file := layout.select_label_file(files):
                label_map = self._read_label_map(scene.path, label_file)
                _validate_size(label_map.source, "labels", label_map.size, scene.label_map.size)
                view_labels[offset] = self._decode_labels(label_map).byte()
        return {offset: view_labels[offset] for offset in self.offsets if offset in view_labels}

    def with_colour_labels(self, default_class: int) -> Self:
        if self._class_list.classes != URBANLF_CLASS_LIST.classes:
            return self
        return self._copy_with(_default_colour_class=default_class)

    def read_disparity(self, index: int, source: str) -> Tensor:
        if source not in _DISPARITY_STEMS:
            raise LFZooValueError(
                f"disparity must be 'estimated', 'authors' or 'truth', got {source!r}"
            )
        scene = self._items[index].path
        stem = _DISPARITY_STEMS[source]
        directories = list(layout.iter_scene_directories(scene))
        if directories:
            names = [
                name for name, offset in self._map_view_names(scene).items() if offset == CENTRE
            ]
            stems = [*(f"{name}_{stem}" for name in names), stem]
        else:
            directories, stems = [scene.parent], [f"{scene.stem}_{stem}"]
        filenames = [stem + suffix for stem in stems for suffix in DISPARITY_SUFFIXES]
        for directory in directories:
            if file := layout.find_entry(directory, filenames):
                return read_disparity(file)
        raise LFZooFileNotFoundError(
            f"{scene} has no {' or '.join(f'{stem}.npy' for stem in stems)}; "
            "use disparity='estimated'"
        )

    def estimate_disparity(
        self,
        index: int,
        model: LightFieldModel,
        disparity_range: tuple[float, float] | None = None,
        protocol: str = "default",
    ) -> Tensor:
        """Return `model`'s estimate `[H, W]`, which is cached until a file of the scene changes.

        Args:
            index: The scene's index.
            model: The model whose estimator runs.
            disparity_range: The search range, by default the protocol's.
            protocol: The name of the model's protocol.
        """
        offsets = model.views_to_read(protocol)
        model_protocol = model.protocol(protocol)
        disparity_range = disparity_range or model_protocol.disparity_range
        bytecode = describe_bytecode(type(model).estimate_disparity)
        estimator = ESTIMATOR_VERSION, model_protocol.disparity_method, model.architecture, bytecode
        file_stats = list_file_stats(self._items[index].path)
        inputs = file_stats, offsets, self._positions, self._requested_grid
        key = hashlib.sha256(repr((estimator, inputs, disparity_range)).encode()).hexdigest()
        cache_file = get_cache_directory() / "disparity" / f"{key[:32]}.npy"
        if not cache_file.exists():
            with torch.no_grad():
                views = self.views(index, offsets).to(model.device)
                disparity = estimate_input_disparity(model, views, model_protocol, disparity_range)
            with write_atomically(cache_file) as temporary_file:
                np.save(temporary_file, disparity[0].float().cpu().numpy())
        return read_disparity(cache_file)

    # Views

    def _resolve_geometry(
        self, scenes: list[SceneFiles], orientation: str | Orientation | None
    ) -> None:
        """Measure the grid and the orientation, on the same scenes for every split."""
        scenes = [scene for scene in scenes if scene.label_files] or scenes
        stride = max(1, len(scenes) // _ORIENTATION_SCENE_COUNT)
        paths = [scene.path for scene in scenes[::stride][:_ORIENTATION_SCENE_COUNT]]
        probes = [self._open_views(path) for path in paths]
        self._stored_grid = Counter(views.grid for views in probes).most_common(1)[0][0]
        for path, views in zip(paths, probes, strict=True):
            self._validate_grid(path, views)
            views.get_size()
        self.orientation = resolve_orientation(orientation or "auto", probes, self.root)
        self._positions = probes[0].get_stored_positions(self.orientation, self.centre)
        self.offsets = tuple(self._positions)
        rows, columns = (max(axis) - min(axis) + 1 for axis in zip(*self.offsets, strict=True))
        self.grid = (rows, columns)

    def _open_views(self, scene: Path) -> StoredViews:
        if scene in self._views_cache:
            return self._views_cache[scene]
        # The first call may decode views to detect the grid. Later ones hold only file names.
        views = open_views(scene, self._grid_cache.get(scene, self._requested_grid))
        if scene in self._grid_cache and isinstance(views.directory, Path):
            self._views_cache[scene] = views
        self._grid_cache[scene] = views.grid
        return views

    def _validate_grid(self, scene: Path, views: StoredViews) -> None:
        if views.grid != self._stored_grid:
            raise LFZooValueError(
                f"{scene} has a grid of {views.grid}, but the other scenes have "
                f"{self._stored_grid}; all scenes of a dataset must have the same grid"
            )

    def _open_validated(self, scene: _Scene) -> StoredViews:
        views = self._open_views(scene.path)
        self._validate_grid(scene.path, views)
        if views.get_stored_positions(self.orientation, self.centre) != self._positions:
            raise LFZooValueError(
                f"{scene.path} has different views of its grid than the other scenes; "
                "all scenes of a dataset must have the same views"
            )
        return views

    def _map_view_names(self, scene: Path) -> dict[str, Offset]:
        """Return the offset of each view by its file's stem, and by `<row>_<column>`."""
        views = self._open_views(scene)
        self._validate_grid(scene, views)
        files = views.files if views.directory is not None else {}
        stems = {position: layout.get_stem(file.name) for position, file in files.items()}
        numbers = {position: re.findall(r"\d+", stem) for position, stem in stems.items()}
        varying_columns = [
            column
            for column, values in enumerate(zip(*numbers.values(), strict=False))
            if len(set(values)) > 1
        ]
        names = {}
        for offset, position in self._positions.items():
            stem = stems.get(position)
            # File names with a row and a column may count from anywhere. Otherwise, from 1.
            if stem and len(varying_columns) > 1:
                row, column = (int(numbers[position][i]) for i in varying_columns[:2])
                names[f"{row}_{column}"] = offset
            elif not _COORDINATES.fullmatch(stem or ""):
                names[f"{position[0] + 1}_{position[1] + 1}"] = offset
            if stem:
                names[stem] = offset
        return names

    # Labels

    def _group_label_files(self, scene: SceneFiles) -> dict[Offset, list[LabelFile]]:
        """Return the label files of each view."""
        has_view_labels = any(label_file.view_name for label_file in scene.label_files)
        offsets = self._map_view_names(scene.path) if has_view_labels else {}
        groups = defaultdict(list)
        for label_file in scene.label_files:
            name = label_file.view_name
            if name in offsets:
                groups[offsets[name]].append(label_file)
            elif _COORDINATES.fullmatch(name):
                raise LFZooValueError(
                    f"{label_file.source} names the view {name}, but the views of {scene.path} "
                    f"are {format_truncated_list(offsets, 4)}; name it after its view's file"
                )
            elif not name or (len(scene.label_files) == 1 and label_file.suffix == ".json"):
                groups[CENTRE].append(label_file)
        return groups

    def _read_label_map(self, scene: Path, label_file: LabelFile) -> LabelMap:
        return read_label_map(label_file.source, lambda: self._open_views(scene).get_size())

    def _read_scene(self, files: SceneFiles, only_arrays: bool) -> _Scene:
        """Read the labels of the centre view."""
        if not files.label_files:
            return _Scene(files, files.name)
        candidates = self._group_label_files(files)[CENTRE]
        if not candidates:
            names = (label_file.view_name for label_file in files.label_files)
            raise self._create_other_view_error(files.path, format_truncated_list(names))
        if only_arrays:
            candidates = [label_file for label_file in candidates if label_file.suffix == ".npy"]
        label_file = layout.select_label_file(candidates)
        if label_file is None:
            return _Scene(files, files.name)
        label_map = self._read_label_map(files.path, label_file)
        image_stem = layout.get_stem(label_map.image_name)
        if image_stem and self._map_view_names(files.path).get(image_stem, CENTRE) != CENTRE:
            raise self._create_other_view_error(files.path, image_stem)
        return _Scene(files, files.name, label_file, label_map)

    def _create_other_view_error(self, scene: Path, view_names: str) -> LFZooValueError:
        names = [name for name, offset in self._map_view_names(scene).items() if offset == CENTRE]
        return LFZooValueError(
            f"{scene} has labels for another view ({view_names}) than its centre, {names[-1]}; "
            "label that one, or pass the labelled view as centre=(row, column) or --centre, "
            "counting from 0. For separate photos, pass grid=(1, 1) or --grid 1x1"
        )

    def _read_labels(
        self, splits: dict[str, list[SceneFiles]], class_names: Sequence[str] | None
    ) -> None:
        """Read the labels of all splits, and determine their classes and encodings."""
        class_list = None if self._is_urbanlf else _read_declared_classes(self.root, class_names)
        may_be_urbanlf = self._is_urbanlf
        if may_be_urbanlf is None:
            all_files = [files for scenes in splits.values() for files in scenes]
            may_be_urbanlf = class_list is None and has_urbanlf_filenames(all_files)
        self._splits = {
            split: [self._read_scene(files, only_arrays=may_be_urbanlf) for files in scenes]
            for split, scenes in splits.items()
        }
        scenes = [scene for split_scenes in self._splits.values() for scene in split_scenes]
        label_maps = [scene.label_map for scene in scenes if scene.label_map]

        if self._is_urbanlf or (may_be_urbanlf and has_urbanlf_ids(label_maps, self.grid)):
            class_list = URBANLF_CLASS_LIST
            self._encodings = {"arrays": build_id_encoding(class_list)}
            for label_map in label_maps:
                self._encodings["arrays"].get_class_indices(label_map)
            is_real = any(scene.label_file and not scene.label_file.view_name for scene in scenes)
            if is_real and self.centre and self._positions[CENTRE] != (4, 4):
                raise LFZooValueError(
                    f"UrbanLF-Real labels only the view 5_5, got centre={self.centre}; omit centre"
                )
        else:
            if class_list is None and not (label_maps and all(item.names for item in label_maps)):
                raise LFZooFileNotFoundError(
                    f"{self.root} has no classes.txt, and is not UrbanLF as distributed "
                    "(train/Image1/label.npy, counting from 1); add classes.txt with one class "
                    "name per line, each after its id unless the labels count from 0"
                )
            class_list = class_list or collect_annotated_classes(label_maps)
            self._encodings = select_encodings(label_maps, class_list)
        self._class_list = class_list
        self.class_names, self.colours = class_list.names, class_list.colours

    def _get_class_indices(self, label_map: LabelMap) -> Tensor:
        if label_map.file_type not in self._encodings:
            raise LFZooValueError(
                f"{label_map.source} is of another type than the centre views' labels "
                f"({', '.join(self._encodings)}); save it in the same way"
            )
        return self._lookup_table[self._encodings[label_map.file_type].get_class_indices(label_map)]

    def _decode_labels(self, label_map: LabelMap) -> Tensor:
        class_indices = self._get_class_indices(label_map).tolist()
        return torch.from_numpy(label_map.decode(class_indices)).long()

    # Splits

    def _select_split(self, split: str, by_position: bool = False) -> None:
        if split not in SPLITS:
            raise LFZooValueError(f"split must be one of {', '.join(SPLITS)}, got {split!r}")
        self.split = split
        self._statistics = {}
        splits = self._splits
        hint = f"add scenes to {self.root / split.split('+')[0]}"
        if self.has_automatic_split:
            splits = _split_scenes(splits[""], by_position)
            hint = (
                "without train/ and val/, a checksum of its name assigns about one scene in five "
                "to val; move the scenes into train/, val/ and test/ to choose the splits"
            )
        scenes = [scene for name in split.split("+") for scene in splits.get(name, [])]
        if not scenes:
            raise LFZooValueError(f"{self} is empty; {hint}")
        if len({scene.name for scene in scenes}) < len(scenes):
            scenes = [replace(s, name=f"{s.path.parent.name}_{s.name}") for s in scenes]
        self.labelled = any(scene.label_map for scene in scenes)
        if not self.labelled and split != "test":
            raise LFZooFileNotFoundError(
                f"{self} has no labels for {format_truncated_list(s.name for s in scenes)}; add a "
                "label.png, label.npy, LabelMe or CVAT file to each. A prediction of lfzoo counts "
                "only after it is edited"
            )
        self._items = [scene for scene in scenes if scene.label_map or not self.labelled]
        self.unlabelled = tuple(s.path for s in scenes if self.labelled and not s.label_map)
        if self.unlabelled:
            _logger.warning("%s: %s", self, self._describe_unlabelled())

    # Statistics

    def _describe_unlabelled(self) -> str:
        count = len(self.unlabelled)
        names = format_truncated_list(path.name for path in self.unlabelled)
        return f"left out {count} scene{'s' * (count > 1)} without labels: {names}"

    def _list_summary_notes(self) -> list[str]:
        counts = Counter(scene.label_map.file_type for scene in self._items if scene.label_map)
        notes = [
            f"labels: {file_type} ({count}), {self._encodings[file_type].description}"
            for file_type, count in counts.items()
        ]
        return [*notes, self._describe_unlabelled()] if self.unlabelled else notes

    def _inspect_scene(self, index: int, disparity: str) -> tuple[tuple[int, int], Tensor]:
        scene = self._items[index]
        size = self._open_validated(scene).get_size()
        if disparity != "estimated":
            disparity_size = self.read_disparity(index, disparity).shape
            _validate_size(scene.path, "disparity", disparity_size, size)
        pixel_counts = torch.zeros(256, dtype=torch.long)
        if label_map := scene.label_map:
            _validate_size(scene.path, "labels", label_map.size, size)
            class_indices = self._get_class_indices(label_map)
            pixel_counts.index_add_(0, class_indices, torch.tensor(label_map.pixel_counts))
        return size, pixel_counts

    def _compute_views_digest(self, index: int) -> bytes:
        files = self._open_views(self._items[index].path).files
        order = repr(list(self._positions.values())).encode()
        return order + compute_content_digest(dict.fromkeys(files[key] for key in sorted(files)))


class UrbanLF(LightFieldDataset):
    """Any UrbanLF subset: `.npy` labels from 1 to 14, whatever the scenes are named.

    Args:
        root: The subset's directory. A class list in it is not read.
        split: As for `open_dataset`.
        class_names: Selects and orders UrbanLF's classes by name.
        **options: As for `open_dataset`.
    """

    _is_urbanlf = True


class SceneFolder(LightFieldDataset):
    """A directory of your own scenes, which is never recognised as UrbanLF.

    Args:
        root: The dataset's directory.
        split: As for `open_dataset`.
        class_names: As for `open_dataset`.
        **options: As for `open_dataset`.
    """

    _is_urbanlf = False


def open_dataset(
    root: str | Path,
    split: str = "train",
    class_names: Sequence[str] | None = None,
    **options: Unpack[DatasetOptions],
) -> LightFieldDataset:
    """Open a split of UrbanLF, or of your own scenes, as a torch dataset.

    Args:
        root: The dataset's directory, in a layout of `docs/data.md`.
        split: `train`, `val`, `test` or `train+val`.
        class_names: The classes of the ids 0, 1, ..., if `root` has no class list. If it has one,
            these select and order its classes by name.
        **options: `views`, `transform`, `grid`, `centre` and `orientation`; see `DatasetOptions`.

    Returns:
        A dataset of `(lf, labels)`. `lf` is uint8 `[U, V, 3, H, W]`, or `Views` with `views=`, a
        sparse rig or another centre. `labels` is int64 `[H, W]`, from 0, with 255 for unknown.
    """
    return LightFieldDataset(root, split, class_names, **options)


def _read_declared_classes(root: Path, class_names: Sequence[str] | None) -> ClassList | None:
    """Return the class list of `root` or of its splits, combined with `class_names`."""
    files = [layout.find_entry(root, CLASS_LIST_FILENAMES)]
    if not files[0]:
        directories = layout.find_split_directories(root).values()
        files = [layout.find_entry(directory, CLASS_LIST_FILENAMES) for directory in directories]
    class_lists = {read_class_list(file): file for file in files if file}
    if len(class_lists) > 1:
        raise LFZooValueError(
            f"the class lists {format_truncated_list(class_lists.values())} differ; "
            "all splits must have the same classes"
        )
    class_list = next(iter(class_lists), None)
    if class_names is None:
        return class_list
    requested_list = ClassList.from_names(class_names)
    if class_list is None:
        return requested_list

    indices = match_names(requested_list.names, class_list.names)
    if len(indices) - indices.count(None) == min(len(indices), len(class_list.names)):
        return class_list  # A subset or a superset, which `with_classes` then applies.
    is_in_order = all(index in (None, position) for position, index in enumerate(indices))
    if is_in_order and len(indices) == len(class_list.names):
        return class_list.rename_classes(requested_list.names)
    raise LFZooValueError(
        f"class_names ({format_truncated_list(class_names)}) neither select from the class list "
        f"({format_truncated_list(class_list.names)}) nor rename it in order; omit class_names, "
        "and call with_classes(names, mapping) on the dataset"
    )


def _split_scenes(scenes: list[_Scene], by_position: bool) -> dict[str, list[_Scene]]:
    if by_position:
        labelled_scenes = [scene for scene in scenes if scene.label_map]
        validation_scenes = labelled_scenes[4::5] or labelled_scenes[1:][-1:]
    else:
        validation_scenes = [scene for scene in scenes if layout.is_validation_scene(scene.files)]
    validation_paths = {scene.path for scene in validation_scenes}
    training_scenes = [scene for scene in scenes if scene.path not in validation_paths]
    return {"train": training_scenes, "val": validation_scenes}


def _validate_offsets(views: Sequence[Offset] | None) -> tuple[Offset, ...] | None:
    if views is None:
        return None
    try:
        offsets = tuple(dict.fromkeys((int(du), int(dv)) for du, dv in views))
    except (TypeError, ValueError):
        offsets = ()
    if not offsets:
        raise LFZooValueError(f"views must be offsets (du, dv), such as model.views, got {views!r}")
    return offsets


def _validate_size(
    source: object, map_name: str, actual_size: Sequence[int], view_size: Sequence[int]
) -> None:
    if tuple(actual_size) != tuple(view_size):
        raise LFZooValueError(
            f"{source}: the size of its {map_name} is {actual_size[1]}x{actual_size[0]}, "
            f"but its views are {view_size[1]}x{view_size[0]}; save both at one size"
        )

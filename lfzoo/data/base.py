"""The dataset interface of training and evaluation, and an adapter for any torch dataset."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from lfzoo.classes import IGNORE, Colour, create_palette, match_names, validate_class_names
from lfzoo.core import LightFieldModel
from lfzoo.data.transforms import Sample, Transform, load_transformed
from lfzoo.errors import LFZooTypeError, LFZooValueError, format_truncated_list
from lfzoo.io.reader import read_views
from lfzoo.ops.rigs import select_usable_offsets
from lfzoo.ops.views import CENTRE, Offset, Views


class Scenes(Dataset[Any]):
    """Labelled light fields, of which any subset of views can be decoded.

    Attributes:
        class_names: The classes of the labels 0, 1, ...
        colours: Each class's red, green and blue.
        offsets: The `(du, dv)` of every view of a scene.
        labelled: False for a test split without labels.
        unlabelled: The paths of the scenes that are excluded because they have no labels.
        wanted: The requested views: the offsets that an item contains, or None for all.
        transform: The function that is applied to each item.
    """

    class_names: tuple[str, ...]
    colours: list[Colour]
    offsets: tuple[Offset, ...]
    labelled = True
    unlabelled: tuple[Any, ...] = ()
    wanted: tuple[Offset, ...] | None = None
    transform: Transform | None = None

    _items: list[Any]
    _lookup_table = torch.arange(256)
    """Maps the stored class indices to those of `class_names`."""
    _statistics: dict[str, tuple[tuple[int, int], Tensor]]

    def __len__(self) -> int:
        return len(self._items)

    def __str__(self) -> str:
        return "the dataset"

    def __getitem__(self, index: int) -> tuple[Tensor | Views, Tensor | None]:
        sample = self.load_sample(index)
        return sample.views, sample.labels

    def load(
        self, index: int, offsets: Sequence[Offset] | None, disparity: Tensor | None = None
    ) -> Sample:
        """Load a scene as it is stored, without the dataset's `views` and `transform`.

        Args:
            index: The scene's index.
            offsets: The views to decode, or None for all.
            disparity: A map `[H, W]` to include in the result.

        Returns:
            Views `[1, N, 3, H, W]` and labels `[H, W]`.
        """
        raise NotImplementedError

    def views(self, index: int, offsets: Sequence[Offset] | None = None) -> Views:
        """Decode the views of a scene.

        Args:
            index: The scene's index.
            offsets: The views to decode, or None for all.

        Returns:
            Those of `offsets` that the scene has, as a batch of one: `[1, N, 3, H, W]`.
        """
        return self.load(index, offsets).views

    def labels(self, index: int) -> Tensor:
        """Decode the labels of a scene.

        Args:
            index: The scene's index.

        Returns:
            int64 `[H, W]`, from 0, with 255 for unknown.
        """
        return self.load(index, [CENTRE]).labels

    def summary(self) -> str:
        """Describe the dataset, for a user to verify.

        Returns:
            Lines that state the label encoding, and each class's fraction of the pixels.
        """
        scene_count = "1 scene" if len(self) == 1 else f"{len(self)} scenes"
        lines = [f"{scene_count} of {len(self.offsets)} views in {self}"]
        lines += self._list_summary_notes()
        if self.labelled:
            self.validate_scenes()
            pixel_counts = self._statistics["estimated"][1]
            fractions = (pixel_counts / pixel_counts.sum()).tolist()
            rows = [*zip(self.class_names, fractions, strict=False)]
            rows.append(("(unknown)", fractions[IGNORE]))
            width = max(len(name) for name, _ in rows)
            for name, fraction in rows:
                percentage = f"{fraction:.2%}" if fraction else "none"
                lines.append(f"  {name:{width}} {percentage:>7}")
        return "\n".join(lines)

    def subset(self, indices: Iterable[int]) -> Self:
        """Select scenes.

        Args:
            indices: The indices of at least one scene.

        Returns:
            A dataset of those scenes.
        """
        items = [self._items[index] for index in indices]
        if not items:
            raise LFZooValueError(f"indices is empty; select at least one scene of {self}")
        return self._copy_with(_items=items)

    def with_classes(
        self, names: Sequence[str], mapping: Mapping[str, str | None] | None = None
    ) -> Self:
        """Renumber, merge or drop classes by name.

        Args:
            names: The new classes. An old class that is not among them becomes unknown.
            mapping: The new name of some old classes, or None for unknown. Several may merge.

        Returns:
            The same scenes, with labels that index `names`.
        """
        names = validate_class_names(names)
        target_names: list[str | None] = list(self.class_names)
        for old_name, new_name in (mapping or {}).items():
            index = match_names([old_name], self.class_names)[0]
            if index is None:
                raise LFZooValueError(
                    f"mapping has the key {old_name!r}, but the classes of {self} are "
                    f"{format_truncated_list(self.class_names)}"
                )
            target_names[index] = new_name
        indices = get_class_indices(target_names, names)
        colours = create_palette(names)
        for index, colour in reversed(list(zip(indices, self.colours, strict=True))):
            if index != IGNORE:
                colours[index] = colour
        lookup_table = create_lookup_table(indices)[self._lookup_table]
        return self._copy_with(class_names=names, colours=colours, _lookup_table=lookup_table)

    def get_scene_name(self, index: int) -> str:
        """Return a name for scene `index` that is unique in the split and a valid file name."""
        raise NotImplementedError

    def load_sample(
        self, index: int, offsets: Sequence[Offset] | None = None, disparity: Tensor | None = None
    ) -> Sample:
        """As `load`, but limited to the dataset's `views`, and after its `transform`.

        Args:
            index: The scene's index.
            offsets: The `(du, dv)` of the requested views.
            disparity: A map `[H, W]` to include in the result.
        """
        selected_offsets = self.offsets
        for requested_offsets in filter(None, (self.wanted, offsets)):
            selected_offsets = tuple(select_usable_offsets(selected_offsets, requested_offsets))
        return load_transformed(
            lambda source_offsets: self.load(index, source_offsets, disparity),
            selected_offsets,
            self.offsets,
            self.transform,
        )

    def load_view_labels(self, index: int) -> dict[Offset, Tensor]:
        """Return uint8 labels `[H, W]` for each view of scene `index` that has a label file."""
        return {}

    def read_disparity(self, index: int, source: str) -> Tensor:
        """Return the stored map `[H, W]` of a scene.

        Args:
            index: The scene's index.
            source: `authors` or `truth`.
        """
        raise LFZooValueError(f"{self} stores no disparity; use disparity='estimated'")

    def estimate_disparity(
        self,
        index: int,
        model: LightFieldModel,
        disparity_range: tuple[float, float] | None = None,
        protocol: str = "default",
    ) -> Tensor | None:
        """Return `model`'s estimate `[H, W]`, or None if the scenes are random.

        Args:
            index: The scene's index.
            model: The model whose estimator runs.
            disparity_range: The search range, by default the protocol's.
            protocol: The name of the model's protocol.
        """
        return None

    def with_colour_labels(self, default_class: int) -> Self:
        """Use UrbanLF-Real's `label.png`, with `default_class` for colours of no class."""
        return self

    def validate_scenes(self, disparity: str = "estimated") -> tuple[tuple[int, int], Tensor]:
        """Raise an error that names the first invalid scene.

        Args:
            disparity: `estimated`, or the stored disparity that each scene must have.

        Returns:
            The minimum height and width, and the pixel count of each class.
        """
        if disparity not in self._statistics:
            results = [self._inspect_scene(index, disparity) for index in range(len(self))]
            sizes, counts = zip(*results, strict=True)
            heights, widths = zip(*sizes, strict=True)
            self._statistics[disparity] = (min(heights), min(widths)), torch.stack(counts).sum(0)
        min_size, pixel_counts = self._statistics[disparity]
        return min_size, pixel_counts[: len(self.class_names)]

    def compute_fingerprint(self) -> str:
        """Return a digest of the classes, labels and views, which is independent of their paths."""
        digest = hashlib.sha256(repr((self.class_names, self.offsets)).encode())
        for index in range(len(self)):
            digest.update(self.labels(index).byte().numpy().tobytes())
            digest.update(self._compute_views_digest(index))
        return digest.hexdigest()

    def _inspect_scene(self, index: int, disparity: str) -> tuple[tuple[int, int], Tensor]:
        """Return a scene's size, and the pixel count of each of the 256 labels."""
        if disparity != "estimated":
            self.read_disparity(index, disparity)
        sample = self.load(index, [CENTRE])
        return sample.views.size, sample.labels.flatten().bincount(minlength=256)

    def _compute_views_digest(self, index: int) -> bytes:
        return hashlib.sha256(self.views(index).pixels.cpu().numpy().tobytes()).digest()

    def _list_summary_notes(self) -> list[str]:
        return []

    def _copy_with(self, **attributes: Any) -> Self:
        dataset = copy.copy(self)
        vars(dataset).update(attributes, _statistics={})
        return dataset


class TorchScenes(Scenes):
    """Adapts a torch dataset of `(lf, labels)`. Items may be random, so each is read once."""

    def __init__(self, dataset: Any, class_names: Sequence[str]) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
            raise LFZooTypeError(
                "expected a directory, or a dataset with a length above 0 whose items are "
                f"(lf, labels), got {type(dataset).__name__}"
            )
        self.dataset = dataset
        self.class_names = validate_class_names(class_names)
        self.colours = create_palette(self.class_names)
        self._items = list(range(len(dataset)))
        self._statistics = {}
        self._stored_class_count = len(self.class_names)
        self.offsets = self.load(0, None).views.offsets

    def get_scene_name(self, index: int) -> str:
        return f"item{self._items[index]}"

    def load_sample(
        self, index: int, offsets: Sequence[Offset] | None = None, disparity: Tensor | None = None
    ) -> Sample:
        return self.load(index, offsets, disparity)

    def load(
        self, index: int, offsets: Sequence[Offset] | None, disparity: Tensor | None = None
    ) -> Sample:
        item = self.dataset[self._items[index]]
        source = f"item {self._items[index]} of {self}"
        if not isinstance(item, tuple | list) or len(item) != 2 or item[1] is None:
            raise LFZooTypeError(f"{source} must be a pair (lf, labels), got {type(item).__name__}")
        views = read_views(item[0], offsets).cpu()
        labels = item[1] if isinstance(item[1], Tensor) else torch.from_numpy(np.array(item[1]))
        labels = labels[0] if labels.ndim == 3 and len(labels) == 1 else labels
        if labels.is_floating_point() or tuple(labels.shape) != views.size:
            raise LFZooValueError(
                f"{source} must have integer labels of its views' size, {list(views.size)}, "
                f"got {labels.dtype} of shape {list(labels.shape)}"
            )
        labels = labels.long().cpu()
        is_invalid = (labels < 0) | ((labels >= self._stored_class_count) & (labels != IGNORE))
        if is_invalid.any():
            invalid_labels = format_truncated_list(labels[is_invalid].unique().tolist())
            raise LFZooValueError(
                f"{source} contains the labels {invalid_labels}, expected 0 to "
                f"{self._stored_class_count - 1}, or {IGNORE} for unknown; renumber them, or set "
                "the dataset's class_names"
            )
        return Sample(views, remap_labels(labels, self._lookup_table), disparity)


def as_scenes(dataset: Any, class_names: Sequence[str]) -> Scenes:
    """Adapt any dataset of `(lf, labels)` to the `Scenes` interface.

    Args:
        dataset: A torch dataset or a list. `lf` is what `model.predict` accepts, and `labels` is
            `[H, W]`, from 0, with 255 for unknown.
        class_names: The classes of the labels, unless `dataset` has its own `class_names`.

    Returns:
        `dataset` itself if it is `Scenes`, and otherwise an adapter.
    """
    if type(dataset) is Subset and isinstance(dataset.dataset, Scenes):
        return dataset.dataset.subset(map(int, dataset.indices))
    if isinstance(dataset, Scenes):
        return dataset
    return TorchScenes(dataset, _find_class_names(dataset) or class_names)


def get_class_indices(names: Sequence[str | None], valid_names: Sequence[str]) -> list[int]:
    """Return the index in `valid_names` of each of `names`, which may repeat, or else 255.

    Args:
        names: Class names, or None for unknown.
        valid_names: The names to search.
    """
    indices = [None if name is None else match_names([name], valid_names)[0] for name in names]
    return [IGNORE if index is None else index for index in indices]


def create_lookup_table(class_indices: list[int]) -> Tensor:
    """Return `class_indices`, padded with 255 to a length of 256."""
    return torch.tensor(class_indices + [IGNORE] * (256 - len(class_indices)))


def remap_labels(labels: Tensor, lookup_table: Tensor) -> Tensor:
    """Return `lookup_table[labels]`. NumPy's `take` is faster than torch's indexing.

    Args:
        labels: int64 `[H, W]`.
        lookup_table: int64 `[256]`, from `create_lookup_table`.
    """
    return torch.from_numpy(lookup_table.numpy().take(labels.numpy()))


def _find_class_names(dataset: Any) -> Sequence[str] | None:
    names = getattr(dataset, "class_names", None)
    if names is not None:
        return tuple(names)
    if isinstance(dataset, Subset):
        return _find_class_names(dataset.dataset)
    children = dataset.datasets if isinstance(dataset, ConcatDataset) else []
    distinct_names = set(map(_find_class_names, children)) - {None}
    if len(distinct_names) > 1:
        raise LFZooValueError(
            "the concatenated datasets have different class_names; "
            "call dataset.with_classes(names) on each"
        )
    return next(iter(distinct_names), None)

"""Training batches from the cached features of a model's frozen encoder.

A model supports this with two methods, which its `compute` calls in turn:
`encode(views, disparity)` has no trainable parameter and returns a dict of maps `[B, C, h, w]`;
`decode(maps, request)` returns the outputs. Each map covers the image, at any resolution.
Full frames are encoded, as in `predict`, and the crops are cut from the maps.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.classes import IGNORE
from lfzoo.core import LightFieldModel
from lfzoo.core.precision import create_autocast_context, parse_precision, select_auto_dtype
from lfzoo.core.recipes import Keep, Recipe
from lfzoo.data.transforms import Augmentation, Sample, Transform
from lfzoo.ops.image import resize_nearest
from lfzoo.ops.views import CENTRE, Views
from lfzoo.training.batches import Batch, BatchShard, RandomStream, SampleStream
from lfzoo.training.feature_cache import FeatureCache, Features

_TEST_IMAGE_LENGTH = 64
_ANCHOR_STRIDE = 4
_MAP_PREFIX = "maps."


def supports_feature_cache(model: LightFieldModel) -> bool:
    """Return whether `encode` and `decode` are the full model, and `encode` is frozen."""
    if not (hasattr(model, "encode") and hasattr(model, "decode")):
        return False

    def find_mro_index(method_name: str) -> int:
        return next(i for i, base in enumerate(type(model).__mro__) if method_name in vars(base))

    # A subclass may have added layers around the two methods.
    if min(map(find_mro_index, ("compute", "forward", "loss_terms"))) < find_mro_index("decode"):
        return False
    offsets = tuple(dict.fromkeys([CENTRE, *model.views]))
    shape = (1, len(offsets), 3, _TEST_IMAGE_LENGTH, _TEST_IMAGE_LENGTH)
    pixels = torch.zeros(shape, device=model.device)
    encoder: Any = model.eval()
    with torch.enable_grad():
        maps = encoder.encode(Views(pixels, offsets), pixels[:, 0, 0])
    return not any(feature_map.requires_grad for feature_map in maps.values())


class FrozenEncoder:
    """Runs a model's `encode` on one sample, with the optimisations of `predict`."""

    def __init__(self, samples: SampleStream, precision: str) -> None:
        self._samples = samples
        self._model: Any = samples.model.prepared()
        is_auto = precision == "auto"
        self._dtype = select_auto_dtype(self._model) if is_auto else parse_precision(precision)

    @torch.no_grad()
    def __call__(self, sample: Sample) -> Features:
        """Return the maps `[1, C, h, w]`, on the model's device."""
        stream = self._samples
        device = stream.model.device
        views = stream.model.select_views(sample.views.to(device))
        disparity = None if sample.disparity is None else sample.disparity[None].to(device)
        if disparity is None and stream.accepts_disparity and stream.needs_estimate:
            disparity = stream.model.estimate_disparity(views, stream.disparity_range)
        with create_autocast_context(self._dtype, device):
            maps: Features = self._model.encode(views, disparity)
        return maps


def _create_frame(maps: Features, labels: Tensor) -> Features:
    """Return a cache entry: the maps, the labels, and what is needed to crop them.

    `grid_size` is the size of the coarsest map that divides the finest one. Crops align with it.
    """
    map_sizes = np.array([feature_map.shape[-2:] for feature_map in maps.values()])
    finest_size = map_sizes.max(0)
    grid_size = map_sizes[(finest_size % map_sizes == 0).all(1)].min(0)
    label_size = np.minimum(labels.shape, 2 * finest_size).tolist()
    resized_labels = resize_nearest(labels, label_size).byte()
    return {
        **{_MAP_PREFIX + name: compress_map(value[0]) for name, value in maps.items()},
        "labels": resized_labels,
        "edge_labels": _find_edge_labels(resized_labels),
        "image_size": torch.tensor(labels.shape),
        "grid_size": torch.from_numpy(grid_size),
    }


def compress_map(feature_map: Tensor) -> Tensor:
    """Return `feature_map` in float16, unless it would overflow or is not floating point."""
    if feature_map.is_floating_point() and feature_map.abs().max() < torch.finfo(torch.half).max:
        return feature_map.half()
    return feature_map


def _find_edge_labels(labels: Tensor) -> Tensor:
    """Return the subsampled labels, with 255 everywhere except at class boundaries."""
    coarse_labels = labels[::_ANCHOR_STRIDE, ::_ANCHOR_STRIDE]
    is_edge = torch.zeros_like(coarse_labels, dtype=torch.bool)
    for axis in (0, 1):
        for shift in (-1, 1):
            is_edge |= coarse_labels != coarse_labels.roll(shift, axis)
    return coarse_labels.masked_fill(~is_edge, IGNORE)


def _sample_anchor(edge_labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a position on the boundary of a random class or, as often, anywhere."""
    classes = np.unique(edge_labels[edge_labels != IGNORE])
    choice = rng.integers(len(classes) + 1)
    is_candidate = edge_labels == classes[choice] if choice < len(classes) else edge_labels >= 0
    positions = np.argwhere(is_candidate)
    return _ANCHOR_STRIDE * positions[rng.integers(len(positions))]


def _crop_frame(
    frame: Features, crop_size: np.ndarray, rng: np.random.Generator
) -> tuple[Features, Tensor]:
    """Return the maps and labels of a random window of `crop_size` grid cells."""
    grid_size = frame["grid_size"].numpy()
    anchor = _sample_anchor(frame["edge_labels"].numpy(), rng) * grid_size // frame["labels"].shape
    corner = (anchor - rng.integers(crop_size)).clip(0, grid_size - crop_size)
    box = np.array([corner, corner + crop_size]) / grid_size
    maps = {}
    for key, value in frame.items():
        if key.startswith(_MAP_PREFIX):
            is_aligned = not np.mod(value.shape[-2:], grid_size).any()
            crop_box = _slice_box if is_aligned else _resample_box
            maps[key.removeprefix(_MAP_PREFIX)] = crop_box(value, box)
    return maps, _slice_box(frame["labels"], box)


def _slice_box(feature_map: Tensor, box: np.ndarray) -> Tensor:
    """Crop `[..., h, w]` to `box`, two corners in fractions of its size."""
    (top, left), (bottom, right) = (box * feature_map.shape[-2:]).round().astype(int)
    return feature_map[..., top:bottom, left:right]


def _resample_box(feature_map: Tensor, box: np.ndarray) -> Tensor:
    """As `_slice_box`, for `[C, h, w]` whose pixels do not align with the box."""
    size = ((box[1] - box[0]) * feature_map.shape[1:] + 1e-6).round().clip(1).astype(int)
    rows, columns = (
        torch.tensor(start + (np.arange(length) + 0.5) * (end - start) / length).float() * 2 - 1
        for start, end, length in zip(*box, size, strict=True)
    )
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)[None]
    maps = feature_map[None].float()
    return F.grid_sample(maps, grid, padding_mode="border", align_corners=False)[0]


def _stack_crops(crops: Sequence[Tensor]) -> Tensor:
    return torch.stack([resize_nearest(crop, crops[0].shape[-2:]) for crop in crops])


class CachedFeatureBatches:
    """Micro-batches of crops from encoded frames. A set of frames is reused, then replaced."""

    def __init__(
        self,
        samples: SampleStream,
        recipe: Recipe,
        shard: BatchShard,
        step_count: int,
        transform: Transform | None = None,
    ) -> None:
        self.samples = samples
        self.shard = shard
        self._recipe = recipe
        self._options = recipe.keep or Keep()
        self._step_count = step_count
        self._transform = transform
        self._frames = FeatureCache(self._encode_frame)

    def load_batches(self, batch_indices: Iterable[int]) -> Iterator[Batch]:
        """Yield the micro-batches in order."""
        yield from map(self._load_batch, batch_indices)

    @cached_property
    def _encoder(self) -> FrozenEncoder:
        # Created on first use, after a resumed run has loaded its weights.
        return FrozenEncoder(self.samples, self._recipe.precision)

    def _encode_frame(self, frame_index: int) -> Features:
        stream = self.samples
        with stream.seed_user_code(frame_index):
            transform = self._transform
            if transform is None:
                height, width = stream.scenes.labels(stream.get_scene_index(frame_index)).shape
                transform = Augmentation((height, width), **self._recipe.augmentation)
            sample = stream.load_sample(frame_index, stream.offsets, transform)
            return _create_frame(self._encoder(sample), sample.labels)

    @cached_property
    def _frame_set_size(self) -> int:
        """The number of frames in memory at a time."""
        first_frame = self._frames[0]
        byte_count = sum(
            value.nbytes for key, value in first_frame.items() if key.startswith(_MAP_PREFIX)
        )
        return max(1, min(self._options.frames, int(self._options.gigabytes * 1e9 / byte_count)))

    def _load_frame(self, sample_index: int) -> Features:
        set_size = self._frame_set_size
        # With many scenes, frames are replaced sooner, so that the run visits every scene.
        min_frame_count = math.ceil(len(self.samples.scenes) / set_size) * set_size
        sample_count = self._step_count * self.shard.batch_size
        reuse_count = max(1, min(self._options.reuse, sample_count // min_frame_count))
        cycle, position = divmod(sample_index, set_size)
        first_index = cycle // reuse_count * set_size
        self._frames.evict_below(first_index)
        order = self.samples.create_rng(RandomStream.FRAME_ORDER, cycle).permutation(set_size)
        return self._frames[first_index + int(order[position])]

    def _get_crop_size(self, frame: Features) -> np.ndarray:
        """Return the recipe's crop size in grid cells, limited to the frame."""
        grid_size = frame["grid_size"].numpy()
        height, width = frame["image_size"].tolist()
        crop_size = grid_size * self._recipe.crop_size((height, width)) / (height, width)
        return np.minimum(crop_size, grid_size)

    def _load_batch(self, batch_index: int) -> Batch:
        sample_indices = self.shard.get_sample_indices(batch_index)
        frames = [self._load_frame(sample_index) for sample_index in sample_indices]
        crop_size = np.min([self._get_crop_size(frame) for frame in frames], axis=0)
        crop_size = crop_size.round().clip(1).astype(int)
        map_crops = []
        label_crops = []
        for sample_index, frame in zip(sample_indices, frames, strict=True):
            rng = self.samples.create_rng(RandomStream.FEATURE_CROP, sample_index)
            maps, labels = _crop_frame(frame, crop_size, rng)
            for name, probability in self._options.dropout.items():
                mask = torch.from_numpy(rng.random((len(maps[name]), 1, 1)) >= probability)
                maps[name] = maps[name].float() * (mask / (1 - probability))
            map_crops.append(maps)
            label_crops.append(labels)
        return {
            "maps": {
                name: _stack_crops([maps[name] for maps in map_crops]).float()
                for name in map_crops[0]
            },
            "labels": _stack_crops(label_crops).long(),
        }

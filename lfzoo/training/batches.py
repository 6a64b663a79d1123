"""Training batches that depend only on the seed and the step."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lfzoo.core import LightFieldModel
from lfzoo.core.recipes import Recipe
from lfzoo.data import Scenes
from lfzoo.data.datasets import LightFieldDataset
from lfzoo.data.transforms import Sample, Transform, load_transformed
from lfzoo.errors import LFZooValueError
from lfzoo.ops.rigs import select_usable_offsets
from lfzoo.ops.views import Offset, collate_views
from lfzoo.training.loop import fork_seeded_rng

Batch = dict[str, Any]
"""The keyword arguments of `Objective.forward`."""


class RandomStream(IntEnum):
    """The independent random streams of a run. Changing a value changes resumed runs."""

    SCENE_ORDER = 0
    VIEWS_PER_SCENE = 1
    VIEWS_PER_STEP = 2
    AUGMENTATION = 3
    FRAME_ORDER = 4
    FEATURE_CROP = 5
    USER_CODE = 6


@dataclass(frozen=True)
class BatchShard:
    """One process's samples of each batch, split into `micro_batch_count` micro-batches."""

    batch_size: int
    micro_batch_count: int = 1
    world_size: int = 1
    rank: int = 0

    def __post_init__(self) -> None:
        if self.batch_size % (self.micro_batch_count * self.world_size):
            raise LFZooValueError(
                f"batch_size={self.batch_size} must be divisible by "
                f"accumulate={self.micro_batch_count} times the process count, {self.world_size}"
            )

    @property
    def micro_batch_size(self) -> int:
        return self.batch_size // (self.micro_batch_count * self.world_size)

    def get_sample_indices(self, batch_index: int) -> range:
        """Return the indices in `SampleStream` of this process's micro-batch `batch_index`."""
        start = (batch_index * self.world_size + self.rank) * self.micro_batch_size
        return range(start, start + self.micro_batch_size)


@dataclass
class SampleStream:
    """An infinite sequence of a model's training samples, shuffled in each epoch."""

    scenes: Scenes
    model: LightFieldModel
    disparity_source: str = "estimated"
    disparity_range: tuple[float, float] | None = None
    seed: int = 0
    precompute_disparity: bool = True
    """Whether to estimate disparity once per scene even if the model can estimate it itself."""

    def __post_init__(self) -> None:
        self.offsets = tuple(self.model.views)
        if self.model.any_grid:
            available_offsets = select_usable_offsets(self.scenes.offsets, self.scenes.wanted)
            self.offsets = tuple(select_usable_offsets(available_offsets, self.offsets))
        self.accepts_disparity = self.model.takes_disparity and len(self.offsets) > 1
        self.needs_estimate = self.model.needs_disparity or self.disparity_range is not None
        # Any other dataset may return a different image on each access.
        self.caches_disparity = (
            self.accepts_disparity
            and self.disparity_source == "estimated"
            and (self.needs_estimate or self.precompute_disparity)
            and isinstance(self.scenes, LightFieldDataset)
        )

    def create_rng(self, stream: RandomStream, *indices: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, *indices])

    def seed_user_code(self, *indices: int) -> AbstractContextManager[None]:
        """Seed torch for a user's dataset or transform, without affecting the model's dropout."""
        rng = self.create_rng(RandomStream.USER_CODE, *indices)
        return fork_seeded_rng(int(rng.integers(2**31)))

    def get_scene_index(self, sample_index: int) -> int:
        epoch, position = divmod(sample_index, len(self.scenes))
        rng = self.create_rng(RandomStream.SCENE_ORDER, epoch)
        return int(rng.permutation(len(self.scenes))[position])

    def load_disparity(self, scene_index: int) -> Tensor | None:
        """Return a scene's disparity `[H, W]`, or None if it is left to the model."""
        if self.caches_disparity:
            return self.scenes.estimate_disparity(scene_index, self.model, self.disparity_range)
        if self.accepts_disparity and self.disparity_source != "estimated":
            return self.scenes.read_disparity(scene_index, self.disparity_source)
        return None

    def load_sample(
        self, sample_index: int, offsets: Sequence[Offset], transform: Transform | None
    ) -> Sample:
        scene_index = self.get_scene_index(sample_index)
        load = partial(self.scenes.load, scene_index, disparity=self.load_disparity(scene_index))
        seed = int(self.create_rng(RandomStream.AUGMENTATION, sample_index).integers(2**31))
        return load_transformed(load, offsets, self.scenes.offsets, transform, seed)


@dataclass
class CropBatches:
    """Micro-batches of augmented crops, with only the views that the step reads."""

    samples: SampleStream
    recipe: Recipe
    shard: BatchShard
    transform: Transform
    worker_count: int = 0

    def load_batches(self, batch_indices: Iterable[int]) -> Iterator[Batch]:
        """Yield the micro-batches in order, with `worker_count` of them prefetched."""
        if not self.worker_count:
            for batch_index in batch_indices:
                with self.samples.seed_user_code(batch_index, self.shard.rank):
                    batch = self._load_batch(batch_index)
                yield batch
            return
        # Threads, because a spawned process would rerun the user's script. Pillow and torch
        # release the GIL.
        with ThreadPoolExecutor(self.worker_count) as pool:
            pending: deque[Future[Batch]] = deque()
            for batch_index in batch_indices:
                pending.append(pool.submit(self._load_batch, batch_index))
                if len(pending) > self.worker_count:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def _sample_view_choices(self, batch_index: int) -> list[int] | None:
        """Return each sample's index into `model.training_views`."""
        choice_count = len(self.samples.model.training_views)
        if choice_count == 1:
            return None
        step = batch_index // self.shard.micro_batch_count
        choices = []
        for sample_index in self.shard.get_sample_indices(batch_index):
            if self.recipe.choose_views == "per_scene":
                scene_index = self.samples.get_scene_index(sample_index)
                rng = self.samples.create_rng(RandomStream.VIEWS_PER_SCENE, scene_index)
            else:
                rng = self.samples.create_rng(RandomStream.VIEWS_PER_STEP, step)
            choices.append(int(rng.integers(choice_count)))
        return choices

    def _load_batch(self, batch_index: int) -> Batch:
        stream = self.samples
        choices = self._sample_view_choices(batch_index)
        offsets: Sequence[Offset] = stream.offsets
        model_estimates_disparity = (
            stream.accepts_disparity
            and stream.disparity_source == "estimated"
            and not stream.caches_disparity
        )
        if choices and not model_estimates_disparity:
            view_sets = (stream.model.training_views[choice] for choice in choices)
            offsets = list(dict.fromkeys(offset for views in view_sets for offset in views))
        samples = [
            stream.load_sample(sample_index, offsets, self.transform)
            for sample_index in self.shard.get_sample_indices(batch_index)
        ]
        disparities = [sample.disparity for sample in samples if sample.disparity is not None]
        return {
            "lf": collate_views([sample.views for sample in samples]),
            "labels": torch.stack([sample.labels for sample in samples]),
            "disparity": torch.stack(disparities) if disparities else None,
            "choices": choices,
        }

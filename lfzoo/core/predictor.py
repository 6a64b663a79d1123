"""The stages of `predict`: read, upload, start the inference, and download the labels."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lfzoo.core.inference import InferenceSettings, run_inference
from lfzoo.core.network import LightFieldNetwork
from lfzoo.core.precision import disable_tf32
from lfzoo.core.predict_options import PredictOptions, load_input_disparity, parse_predict_options
from lfzoo.core.prepared_cache import PreparedModelCache
from lfzoo.core.upload import upload_views
from lfzoo.errors import LFZooRuntimeError
from lfzoo.io.reader import LightFieldSource, LoadedViews, load_views
from lfzoo.ops.alignment import align_views, is_camera_array
from lfzoo.ops.disparity import estimate_disparity
from lfzoo.ops.image import concatenate_chunks
from lfzoo.ops.strips import compute_labels, map_upsampled_strips
from lfzoo.ops.views import CENTRE, Offset, Views, to_uint8
from lfzoo.results.lazy_tensor import LazyTensor
from lfzoo.results.segmentation import Segmentation

_GPU_BATCH_PIXELS = 2**21

_log = logging.getLogger("lfzoo")


@dataclass
class UploadedScene:
    """A private copy of one light field, so that the caller may reuse its buffer.

    Attributes:
        views: The decoded views, as a batch of one on the model's device.
        rig_offsets: The offsets of all views of the light field, decoded or not.
        centre_view: uint8 `[3, H, W]`, on the source's device.
        disparity: The option `disparity`, as `[1, H, W]` on the model's device.
    """

    views: Views
    rig_offsets: tuple[Offset, ...]
    centre_view: Tensor
    disparity: Tensor | None

    def get_batch_key(self) -> tuple[Any, ...]:
        """Return the size, offsets and dtype, which the scenes of a batch must share."""
        return self.views.size, self.views.offsets, self.views.pixels.dtype


@dataclass
class RunningBatch:
    """The outputs of a batch, which a GPU may still be computing.

    Attributes:
        scenes: The B inputs.
        settings: The settings with which it ran.
        probabilities: `[B, C, h, w]`.
        disparity: `[B, H, W]`, if the model read or estimated one.
        download: uint8: whether the probabilities are not finite, whether the model's inference
            copy was stale, and then the labels `[B, H, W]`, flattened.
    """

    scenes: Sequence[UploadedScene]
    settings: InferenceSettings
    probabilities: Tensor
    disparity: Tensor | None
    download: Tensor


@contextmanager
def _translate_memory_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise LFZooRuntimeError(
            "the GPU ran out of memory; pass a smaller tile (tile=320, or --tile 320), "
            "fewer stacks or scales, or run on the CPU"
        ) from error


class Predictor:
    """The stages of one call of `predict`. Only `finish_batch` waits for the GPU."""

    def __init__(
        self, model: LightFieldNetwork, cache: PreparedModelCache, options: PredictOptions
    ) -> None:
        self.settings = parse_predict_options(model, options)
        self.model = model
        self.device = model.device
        self.cache = cache
        self.options = options
        self.has_auto_precision = options.get("precision", "auto") == "auto"

    def select_batch_size(self, size: tuple[int, int]) -> int:
        """Return how many light fields of `size` to run at once."""
        # Batching is no faster on a CPU, and several stacks already form a batch on a GPU.
        stack_count = len(self.settings.stacks or self.model.training_views)
        if self.device.type == "cpu" or stack_count > 1:
            return 1
        return max(1, _GPU_BATCH_PIXELS // math.prod(size))

    def read_scene(self, source: LightFieldSource) -> LoadedViews:
        """Decode the views that the model needs. It may run in a worker thread."""
        options = self.options
        loaded = load_views(
            source,
            self.model.views_to_read(self.settings.protocol, options.get("all_views", False)),
            grid=options.get("grid"),
            orientation=options.get("orientation", "auto"),
            centre=options.get("centre"),
        )
        if not self.model.any_grid:
            loaded.views.require(self.model.views, self.model.display_name)
        return loaded

    @_translate_memory_error()
    @torch.no_grad()
    def upload_scene(self, loaded_views: LoadedViews) -> UploadedScene:
        """Copy the views to the model's device, and align those of a camera array."""
        views = loaded_views.views
        centre_view = to_uint8(views.pixels[0, views.offsets.index(CENTRE)]).clone()
        views = upload_views(views, self.device)
        disparity = self.options.get("disparity")
        corrects_views = self.model.protocol(self.settings.protocol).corrects_exposure
        if disparity is not None:
            disparity = load_input_disparity(disparity, views.size)
            disparity = disparity.to(self.device, non_blocking=self.device.type == "cuda")
        elif corrects_views and is_camera_array(loaded_views.offsets):
            views = align_views(views)
        return UploadedScene(views, loaded_views.offsets, centre_view, disparity)

    @_translate_memory_error()
    @torch.no_grad()
    def start_batch(
        self,
        scenes: Sequence[UploadedScene],
        progress_fraction: float = 1.0,
        settings: InferenceSettings | None = None,
    ) -> RunningBatch:
        """Launch the inference of `scenes`, which are `progress_fraction` of the call's work."""
        settings = settings or self.settings
        callback = self.options.get("progress")

        def report_progress(batch_fraction: float) -> None:
            if callback and progress_fraction:
                callback(batch_fraction * progress_fraction)

        pixels = concatenate_chunks([scene.views.pixels for scene in scenes])
        views = Views(pixels, scenes[0].views.offsets)
        model, is_stale = self.cache.get_model(self.model)
        is_exact = settings.dtype == torch.float32 and not self.has_auto_precision
        with disable_tf32() if is_exact and self.device.type == "cuda" else nullcontext():
            probabilities, disparity = run_inference(
                model, views, scenes[0].disparity, settings, report_progress
            )
        is_invalid = ~probabilities.sum().isfinite()
        is_stale = torch.zeros_like(is_invalid) if is_stale is None else is_stale
        flags = torch.stack([is_invalid, is_stale])
        labels = [compute_labels(scores, views.size).flatten() for scores in probabilities]
        download = torch.cat([flags.byte(), *labels])
        return RunningBatch(scenes, settings, probabilities, disparity, download)

    @_translate_memory_error()
    @torch.no_grad()
    def finish_batch(self, batch: RunningBatch) -> list[Segmentation]:
        """Download the labels, and repeat the inference if it overflowed or used old weights."""
        download = batch.download.cpu()
        is_invalid, is_stale = download[:2].tolist()
        if is_stale:
            self.cache.clear()
            return self.finish_batch(self.start_batch(batch.scenes, 0, batch.settings))
        if is_invalid and self.has_auto_precision and batch.settings.dtype != torch.float32:
            _log.info("%s overflowed; running again in float32", batch.settings.dtype)
            settings = replace(batch.settings, dtype=torch.float32)
            return self.finish_batch(self.start_batch(batch.scenes, 0, settings))
        if is_invalid:
            raise LFZooRuntimeError(
                "the model's output is not finite; check its weights, or pass precision='float32'"
            )
        labels = download[2:].view(-1, *batch.scenes[0].views.size)
        return [self._create_result(batch, index, labels[index]) for index in range(len(labels))]

    def _create_result(self, batch: RunningBatch, index: int, labels: Tensor) -> Segmentation:
        scene = batch.scenes[index]
        probabilities = batch.probabilities[index]
        confidence = None
        if not probabilities.is_cpu:  # so that reading it does not download the probabilities
            confidence = map_upsampled_strips(probabilities, labels.shape, lambda x: x.amax(0))

        disparity = batch.disparity if scene.disparity is None else scene.disparity
        is_final = scene.disparity is not None or self.model.needs_disparity
        can_estimate = len(scene.views.offsets) > 1
        result = Segmentation(
            labels,
            probabilities,
            None if disparity is None else disparity[index],
            self.model.class_names,
            scene.centre_view,
            self.model.class_colours,
            confidence=confidence,
            full_disparity=self._create_lazy_disparity(scene)
            if can_estimate and not is_final
            else None,
        )
        if self.options.get("all_views"):
            result.label_views(scene.views, scene.rig_offsets)
        return result

    def _create_lazy_disparity(self, scene: UploadedScene) -> LazyTensor:
        # The closure must capture neither the model nor the pixels.
        offsets = scene.views.offsets
        disparity_range = self.settings.disparity_range

        def estimate_full_disparity(pixels: Tensor) -> Tensor:
            return estimate_disparity(Views(pixels, offsets), disparity_range, align=False)[0]

        return LazyTensor(estimate_full_disparity, scene.views.pixels)

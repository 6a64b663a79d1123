"""Test procedures: the size, windows, scales and mirroring with which a network sees an image."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lfzoo.core.outputs import Outputs
from lfzoo.core.tiling import Window, list_blended_tiles
from lfzoo.ops.image import resize, resize_disparity, resize_nearest, resize_pixels
from lfzoo.ops.views import Views
from lfzoo.results.segmentation import Segmentation

_MAX_PROBABILITY_PIXELS = 2**22
"""Above this, probabilities are stored smaller than the image, though larger than the logits."""


@dataclass
class Runner:
    """The network and the caller's options, as `Protocol.probabilities` receives them.

    Attributes:
        network: Maps views and their disparity, or None, to `Outputs`.
        tile: The window size, if the caller specified one.
        stride: The step between windows, if the caller specified one.
        advance: To be called with each completed fraction of one pass.
        disparity: Where a protocol stores the network's own estimate, `[B, h, w]`, in pixels of
            that map.
    """

    network: Callable[[Views, Tensor | None], Outputs]
    tile: int | None
    stride: int | None
    advance: Callable[[float], object]
    disparity: Tensor | None = None


class Protocol:
    """The default test procedure. A family subclasses it for that of its authors.

    `predict` calls `resize` once. For each scale it calls `rescale`, optionally `mirror`, and
    `probabilities`, and averages the results.

    Attributes:
        scales: The factors of multi-scale testing.
        default_tile: The tile size for a large image. With None an image is never tiled,
            whatever `tile` the caller passes.
        corrects_exposure: Whether dark views are brightened, black ones replaced, and those of a
            camera array aligned.
        reads_whole_grid: Whether disparity is estimated from all views, not only the model's.
        disparity_range: The range of that estimate, or None to leave it unrestricted.
        disparity_method: `learned` for the model's `estimate_disparity`, or another `method` of
            `ops.estimate_disparity`.
        empty_classes_count: Whether a class with a zero denominator scores 0 in the means,
            instead of being excluded.
        unknown_colour_class: If set, labels are read from a scene's colour image where it has
            one, and a colour outside the palette counts as this class.
    """

    scales: Sequence[float] = (0.75, 1.0, 1.25, 1.5)
    default_tile: int | None = 640
    corrects_exposure = True
    reads_whole_grid = False
    disparity_range: tuple[float, float] | None = None
    disparity_method: Literal["learned", "oavc"] = "learned"
    empty_classes_count = False
    unknown_colour_class: int | None = None

    def resize(self, views: Views) -> Views:
        """Resize the input to the working size, at which the passes are averaged.

        Args:
            views: The input, `[B, N, 3, H, W]`.

        Returns:
            The same views at the working size; by default `views`.
        """
        return views

    def rescale(
        self, views: Views, disparity: Tensor | None, scale: float
    ) -> tuple[Views, Tensor | None]:
        """Resize the input of one pass.

        Args:
            views: At the working size.
            disparity: `[B, H, W]` at that size, or None.
            scale: The factor.

        Returns:
            The views and the disparity at `scale` times the working size.
        """
        if scale == 1:
            return views, disparity
        size = _scale_size(views.size, scale)
        scaled_views = views.map(lambda pixels: resize_pixels(pixels, size))
        return scaled_views, None if disparity is None else resize_disparity(disparity, size)

    def mirror(self, views: Views) -> Views:
        """Mirror the scene horizontally.

        Args:
            views: The input of one pass.

        Returns:
            The flipped images, by default with the columns of the grid reversed too.
        """
        return views.flip(-1)

    def probabilities(
        self, run: Runner, views: Views, disparity: Tensor | None, size: tuple[int, int]
    ) -> Tensor:
        """Run one pass, on the full image or in tiles.

        Args:
            run: The network and the caller's options.
            views: Rescaled, and possibly mirrored.
            disparity: `[B, H, W]` for `views`, or None.
            size: The working size.

        Returns:
            float32 `[B, C, h, w]`, at `size` or smaller.
        """
        if tile_size := self._select_tile_size(views.size, run.tile):
            probabilities, network_disparity = _blend_tiles(run, views, disparity, tile_size)
        else:
            outputs = run.network(views, disparity)
            storage_size = _select_storage_size(views.size, outputs, views.size)
            probabilities = _average_probabilities(outputs, storage_size)
            network_disparity = outputs.disparity
            run.advance(1)
        if run.disparity is None and network_disparity is not None:
            # A copy, because the next replay of a CUDA graph overwrites its outputs.
            network_disparity = network_disparity.to(torch.float32, copy=True)
            run.disparity = resize_nearest(network_disparity, views.size)
        is_full_size = probabilities.shape[2:] == views.size
        return resize(probabilities, size) if is_full_size else probabilities

    def scored(self, result: Segmentation, truth: Tensor) -> tuple[Tensor, Tensor]:
        """Select the labels that an evaluation compares.

        Args:
            result: The prediction.
            truth: The ground-truth labels, `[H, W]`.

        Returns:
            The predicted and the ground-truth labels, both `[h, w]`.
        """
        return result.labels, truth

    def _select_tile_size(self, size: tuple[int, int], requested_size: int | None) -> int | None:
        """Return the tile size for an image of `size`, or None to run it in one piece."""
        if self.default_tile is None:
            return None
        if requested_size is None and size[0] * size[1] <= 1.5 * self.default_tile**2:
            return None
        tile_size = requested_size or self.default_tile
        return tile_size if tile_size < max(size) else None


class FullImageProtocol(Protocol):
    """For a network that resizes its input itself, so that tiling would change its scale."""

    default_tile = None


def _scale_size(size: Sequence[int], scale: float) -> tuple[int, int]:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _select_storage_size(
    image_size: Sequence[int], outputs: Outputs, window_size: Sequence[int]
) -> tuple[int, int]:
    """Return the size of an image's probabilities, given the outputs for one window of it."""
    min_scale = 2 * outputs.logits[0].shape[-1] / window_size[-1]
    budget_scale = math.sqrt(_MAX_PROBABILITY_PIXELS / (image_size[0] * image_size[1]))
    return _scale_size(image_size, min(1, max(budget_scale, min_scale)))


def _average_probabilities(outputs: Outputs, size: Sequence[int]) -> Tensor:
    passes = (resize(logits.float().contiguous(), size).softmax(1) for logits in outputs.logits)
    total = next(passes)
    for probabilities in passes:
        total += probabilities
    return total.div_(len(outputs.logits)) if len(outputs.logits) > 1 else total


def _blend_tiles(
    runner: Runner, views: Views, disparity: Tensor | None, tile_size: int
) -> tuple[Tensor, Tensor | None]:
    """Return the probabilities and the network's own disparity, from overlapping tiles."""
    tiles = list_blended_tiles(views.size, tile_size, runner.stride, views.device)
    total = network_disparity = None
    for window, row_weights, column_weights in tiles:
        tile_views = Views(views.pixels[window], views.offsets)
        outputs = runner.network(tile_views, None if disparity is None else disparity[window])
        weight = row_weights[:, None] * column_weights
        if total is None:
            storage_size = _select_storage_size(views.size, outputs, tile_views.size)
            total = weight.new_zeros(*outputs.logits[0].shape[:2], *storage_size)
        target = total[_scale_window(window, views.size, total.shape[2:])]
        size = target.shape[2:]
        target.addcmul_(_average_probabilities(outputs, size), resize_nearest(weight, size))
        if outputs.disparity is not None:
            if network_disparity is None:
                network_disparity = weight.new_zeros(total.shape[0], *views.size)
            tile_disparity = resize_nearest(outputs.disparity.float(), tile_views.size)
            network_disparity[window].addcmul_(tile_disparity, weight)
        runner.advance(1 / len(tiles))
    assert total is not None
    weight_sum = total.sum(1, keepdim=True).clamp_(min=torch.finfo(total.dtype).tiny)
    return total.div_(weight_sum), network_disparity


def _scale_window(window: Window, old_size: Sequence[int], new_size: Sequence[int]) -> Window:
    rows, columns = (
        slice(span.start * new // old, math.ceil(span.stop * new / old))
        for span, old, new in zip(window[1:], old_size, new_size, strict=True)
    )
    return ..., rows, columns

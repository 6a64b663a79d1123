"""The result of `model.predict`."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lfzoo.arguments import validate_number
from lfzoo.classes import Colour, create_palette
from lfzoo.errors import LFZooValueError
from lfzoo.io.atomic import write_directory, write_file
from lfzoo.ops.disparity import estimate_disparity
from lfzoo.ops.image import resize_nearest
from lfzoo.ops.label_propagation import carry_labels
from lfzoo.ops.strips import compute_labels, map_upsampled_strips
from lfzoo.ops.views import Offset, Views
from lfzoo.results.animation import ViewAnimation
from lfzoo.results.lazy_tensor import LazyTensor, as_lazy_tensor
from lfzoo.results.point_cloud import Camera, write_point_cloud
from lfzoo.results.result_files import (
    DISPARITY_FILE,
    LABELS_FILE,
    OUTPUT_TYPE,
    OVERLAY_FILE,
)
from lfzoo.results.visualisation import (
    DEFAULT_OPACITY,
    draw_disparity,
    draw_labels,
    draw_legend,
    draw_overlay,
)

_MAX_VIEW_LABEL_BYTES = 4 * 10**9
_MAX_PARALLEL_PIXELS = 2**24
_MAX_REPR_CLASSES = 14


class Segmentation:
    """A class for each pixel of the centre view, and on request of every view.

    Its attributes are CPU tensors. Only `labels` and `centre_view` are downloaded at once. The
    others are computed and downloaded when first read.

    Args:
        labels: `[H, W]`, from 0.
        probabilities: float32 `[C, h, w]`, at any resolution.
        disparity: `[h, w]`, at any resolution, but in pixels of `[H, W]`.
        class_names: The C names.
        centre_view: uint8 `[3, H, W]`.
        class_colours: The C colours. By default derived from the names.
        confidence: float32 `[H, W]`. By default derived from `probabilities`.
        full_disparity: A more accurate, costlier estimate. It replaces `disparity` when that
            attribute is first read. The disparity image alone does not trigger it.
    """

    view_labels: Tensor | None = None
    """uint8 `[U, V, H, W]`, after `predict(all_views=True)`."""
    centre: tuple[int, int] | None = None
    """The centre view's index in `view_labels`."""

    def __init__(
        self,
        labels: Tensor,
        probabilities: Tensor | LazyTensor,
        disparity: Tensor | LazyTensor | None,
        class_names: Sequence[str],
        centre_view: Tensor,
        class_colours: Sequence[Colour] | None = None,
        *,
        confidence: Tensor | LazyTensor | None = None,
        full_disparity: LazyTensor | None = None,
    ) -> None:
        self._labels = labels.cpu()
        self._size = tuple(labels.shape)
        self._probabilities = as_lazy_tensor(probabilities)
        self._disparity = None if disparity is None else as_lazy_tensor(disparity)
        self._full_disparity = full_disparity
        self._confidence = None if confidence is None else as_lazy_tensor(confidence)
        self._animation: ViewAnimation | None = None
        self.class_names = tuple(class_names)
        self.class_colours = tuple(class_colours or create_palette(self.class_names))
        self.centre_view = centre_view.cpu()

    @classmethod
    def from_probabilities(
        cls,
        probabilities: Tensor,
        centre_view: Tensor,
        class_names: Sequence[str],
        *,
        disparity: Tensor | LazyTensor | None = None,
        class_colours: Sequence[Colour] | None = None,
        full_disparity: LazyTensor | None = None,
    ) -> Segmentation:
        """Compute the labels and the confidence on the device of `probabilities`.

        Args:
            probabilities: float32 `[C, h, w]`, at any resolution.
            centre_view: uint8 `[3, H, W]`.
            class_names: The C names.
            disparity: As for the class.
            class_colours: As for the class.
            full_disparity: As for the class.

        Returns:
            A result of the size of `centre_view`.
        """
        size = centre_view.shape[1:]
        if probabilities.is_cpu:  # nothing to download, so defer the confidence to save memory
            labels, confidence = compute_labels(probabilities, size), None
        else:
            confidence, labels = map_upsampled_strips(probabilities, size, _stack_max_and_argmax)
        return cls(
            labels.byte(),
            probabilities,
            disparity,
            class_names,
            centre_view,
            class_colours,
            confidence=confidence,
            full_disparity=full_disparity,
        )

    @property
    def labels(self) -> Tensor:
        """int64 `[H, W]`, from 0."""
        self._labels = self._labels.long()
        return self._labels

    def labels_at(self, size: Sequence[int]) -> Tensor:
        """Compute labels at another size, from the probabilities at their original resolution.

        Args:
            size: `(height, width)`.

        Returns:
            int64 `[height, width]`.
        """
        return compute_labels(self._probabilities.compute(), size).long()

    @cached_property
    def probabilities(self) -> Tensor:
        """float32 `[C, H, W]`."""
        probabilities = self._probabilities.compute()
        if probabilities.shape[1:] == self._size:
            return probabilities
        return map_upsampled_strips(probabilities, self._size, lambda strip: strip)

    @cached_property
    def confidence(self) -> Tensor:
        """float32 `[H, W]`: the probability of each pixel's label."""
        if self._confidence is not None:
            return self._confidence.compute().clamp(max=1)
        probabilities = self._probabilities.compute()
        maxima = map_upsampled_strips(probabilities, self._size, lambda strip: strip.amax(0))
        return maxima.clamp_(max=1)

    @property
    def uncertainty(self) -> float:
        """One minus the mean confidence. Scenes with higher values are worth labelling first."""
        return 1 - float(self.confidence.mean())

    @property
    def disparity(self) -> Tensor | None:
        """float32 `[H, W]` in pixels per view step, or None if the prediction has none."""
        source = self._full_disparity or self._disparity
        if source is None:
            return None
        disparity = resize_nearest(source.compute().float(), self._size)
        self._set_disparity(disparity)
        return disparity

    def label_views(
        self,
        views: Views,
        offsets: Sequence[Offset] | None = None,
        *,
        disparity: Tensor | None = None,
        disparity_range: tuple[float, float] | None = None,
    ) -> None:
        """Set `view_labels`, as `predict(all_views=True)` does.

        Args:
            views: The decoded views, as a batch of one.
            offsets: The offsets of all views of the light field. Their bounding grid is labelled.
            disparity: `[H, W]` or `[1, H, W]`, which replaces the result's. If there is neither,
                it is estimated.
            disparity_range: The search range of that estimate.
        """
        row_offsets, column_offsets = zip(*(offsets or views.offsets), strict=True)
        rows = range(min(row_offsets), max(row_offsets) + 1)
        columns = range(min(column_offsets), max(column_offsets) + 1)
        byte_count = len(rows) * len(columns) * math.prod(self._size)
        if byte_count > _MAX_VIEW_LABEL_BYTES:
            raise LFZooValueError(
                f"all_views=True needs {byte_count / 1e9:.1f} GB for {len(rows)}x{len(columns)} "
                f"views of this size, over the limit of {_MAX_VIEW_LABEL_BYTES / 1e9:.0f} GB; use "
                "fewer or smaller views, or call lfzoo.ops.carry_labels on subsets of them"
            )
        grid = [(du, dv) for du in rows for dv in columns]
        if disparity is None and len(grid) > 1 and self.disparity is None:
            disparity = estimate_disparity(views, disparity_range, coarse=True)
        if disparity is not None:
            self._set_disparity(disparity.reshape(self._size))
        if len(grid) == 1:
            view_labels = self._labels.to(torch.uint8, copy=True)
        else:
            view_labels = carry_labels(self._labels[None], self._require_disparity()[None], grid)
        self.view_labels = view_labels.view(len(rows), len(columns), *self._size)
        self.centre = (-rows[0], -columns[0])
        self._animation = ViewAnimation(views)

    def shares(self) -> dict[str, float]:
        """Return the fraction of the pixels in each class that is present, largest first."""
        counts = Image.fromarray(self._labels.byte().numpy()).histogram()
        fractions = {
            name: count / math.prod(self._size)
            for name, count in zip(self.class_names, counts, strict=False)
            if count
        }
        return dict(sorted(fractions.items(), key=lambda item: -item[1]))

    def label_picture(self) -> Image.Image:
        """Return a palette image of the class indices, in the class colours."""
        return draw_labels(self._labels, self.class_names, self.class_colours)

    def overlay(self, opacity: float = DEFAULT_OPACITY, *, legend: bool = True) -> Image.Image:
        """Tint the centre view by class. A black class is drawn as grey stripes.

        Args:
            opacity: The tint's opacity, from 0 to 1.
            legend: Whether to append a list of the largest classes.

        Returns:
            An RGB image. Without a legend, it has the view's size.
        """
        opacity = validate_number("opacity", opacity, 0, 1)
        legend_image = self._draw_legend(self._size[0]) if legend else None
        return draw_overlay(
            self.centre_view, self._labels, self.class_colours, opacity, legend_image
        )

    def disparity_picture(self) -> Image.Image | None:
        """Return an image of disparity, from its 1st (dark) to its 99th percentile (bright)."""
        return None if self.disparity is None else self._draw_disparity().convert("RGB")

    def save(
        self,
        folder: str | Path,
        *,
        legend: bool = True,
        confidence: bool = False,
        disparity_values: bool = False,
        point_cloud: bool = False,
        view_labels: bool | None = None,
        animation: bool = False,
        overwrite: bool = False,
    ) -> Path:
        """Write `labels.png`, `overlay.png` and, if there is disparity, `disparity.png`.

        An earlier, unchanged result in the directory is replaced. Other files are preserved.

        Args:
            folder: The output directory.
            legend: Whether the overlay and the animation have a legend.
            confidence: Add `confidence.npy` and `confidence.png`.
            disparity_values: Add `disparity.npy`.
            point_cloud: Add `points.ply`.
            view_labels: Add `view_labels/<row>_<column>.png`, from 1. By default, if there are any.
            animation: Add `sweep.gif`.
            overwrite: Also replace files that lfzoo did not write, or that were edited.

        Returns:
            The output directory.

        Raises:
            FileExistsError: If such a file conflicts and `overwrite` is false. Nothing is written.
        """
        writers: dict[str, Callable[[Path], object]] = {
            LABELS_FILE: lambda path: write_png(path, self.label_picture()),
            OVERLAY_FILE: lambda path: write_png(path, self.overlay(legend=legend)),
        }
        if disparity_values or point_cloud:
            self._require_disparity()  # first, so that the image shows the same estimate
        if self._disparity is not None:
            writers[DISPARITY_FILE] = lambda path: write_png(path, self._draw_disparity())
        if confidence:
            levels = self.confidence.mul(255).round_().byte().numpy()
            writers["confidence.png"] = lambda path: write_png(path, Image.fromarray(levels))
            writers["confidence.npy"] = lambda path: np.save(path, self.confidence.numpy())
        if disparity_values:
            writers["disparity.npy"] = lambda path: np.save(path, self._require_disparity().numpy())
        if point_cloud:
            writers["points.ply"] = self._write_point_cloud
        if animation:
            writers["sweep.gif"] = lambda path: self._write_animation(path, legend)
        if view_labels or (view_labels is None and self.view_labels is not None):
            writers["view_labels"] = self._write_view_labels
        # The images of a large view are drawn sequentially, to bound the memory.
        worker_count = 1 if math.prod(self._size) > _MAX_PARALLEL_PIXELS else len(writers)
        with (
            write_directory(
                folder, OUTPUT_TYPE, names=[LABELS_FILE, OVERLAY_FILE], overwrite=overwrite
            ) as staging_directory,
            ThreadPoolExecutor(worker_count) as pool,
        ):
            list(pool.map(lambda name: writers[name](staging_directory / name), writers))
        return Path(os.path.expanduser(folder))

    def save_point_cloud(
        self,
        file: str | Path,
        *,
        camera: Camera | None = None,
        by_class: bool = False,
        overwrite: bool = False,
    ) -> Path:
        """Write a PLY file with each pixel's position, colour, `label` and `disparity`.

        Args:
            file: The destination.
            camera: Gives metric coordinates. Without it, the depth scale is arbitrary.
            by_class: Use the class colours instead of the centre view's.
            overwrite: Also replace a file that lfzoo did not write, or that was edited.

        Returns:
            The file's path.
        """
        with write_file(file, "points", overwrite=overwrite) as temporary_path:
            self._write_point_cloud(temporary_path, camera, by_class)
        return Path(os.path.expanduser(file))

    def save_animation(
        self, file: str | Path, *, legend: bool = True, overwrite: bool = False
    ) -> Path:
        """Write an animation of the overlay across the views, after `predict(all_views=True)`.

        Args:
            file: A `.gif`, `.png` or `.webp` file.
            legend: Whether to append a list of the largest classes.
            overwrite: Also replace a file that lfzoo did not write, or that was edited.

        Returns:
            The file's path.
        """
        with write_file(file, "sweep", overwrite=overwrite) as temporary_path:
            self._write_animation(temporary_path, legend)
        return Path(os.path.expanduser(file))

    def _set_disparity(self, disparity: Tensor) -> None:
        self._disparity = as_lazy_tensor(disparity)
        self._full_disparity = None

    def _require_disparity(self) -> Tensor:
        disparity = self.disparity
        if disparity is None:
            raise LFZooValueError(
                "this result has no disparity; predict with all_views=True, on two or more views"
            )
        return disparity

    def _require_all_views(self) -> tuple[Tensor, tuple[int, int], ViewAnimation]:
        if self.view_labels is None or self.centre is None or self._animation is None:
            raise LFZooValueError("this result has no view_labels; predict with all_views=True")
        return self.view_labels, self.centre, self._animation

    def _draw_legend(self, height: int) -> Image.Image:
        colours = dict(zip(self.class_names, self.class_colours, strict=True))
        entries = [(name, fraction, colours[name]) for name, fraction in self.shares().items()]
        return draw_legend(entries, height)

    def _draw_disparity(self) -> Image.Image:
        assert self._disparity is not None
        return draw_disparity(self._disparity.compute().float(), self._size)

    def _write_point_cloud(
        self, path: Path, camera: Camera | None = None, by_class: bool = False
    ) -> None:
        disparity = self._require_disparity()
        colours = self.centre_view
        if by_class:
            colours = torch.from_numpy(np.array(self.label_picture().convert("RGB"))).movedim(2, 0)
        write_point_cloud(path, colours, self._labels, disparity, self.class_names, camera)

    def _write_view_labels(self, directory: Path) -> None:
        labels, _, _ = self._require_all_views()
        directory.mkdir()
        for row, column in np.ndindex(*labels.shape[:2]):
            image = draw_labels(labels[row, column], self.class_names, self.class_colours)
            write_png(directory / f"{row + 1}_{column + 1}.png", image)

    def _write_animation(self, path: Path, has_legend: bool) -> None:
        labels, centre, animation = self._require_all_views()
        legend_image = self._draw_legend(animation.frame_size[0]) if has_legend else None
        animation.write(path, labels, centre, self.class_colours, legend_image)

    def __repr__(self) -> str:
        entries = [f"{name} {fraction:.0%}" for name, fraction in self.shares().items()]
        if len(entries) > _MAX_REPR_CLASSES:
            entries[_MAX_REPR_CLASSES:] = [f"and {len(entries) - _MAX_REPR_CLASSES} more"]
        return f"Segmentation({self._size[1]}x{self._size[0]}: {', '.join(entries)})"

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.overlay().save(buffer, "PNG")
        return buffer.getvalue()


def write_png(path: Path, image: Image.Image) -> None:
    """Write a PNG file with the fastest compression.

    Args:
        path: The destination, in a staging directory.
        image: The image.
    """
    image.save(path, compress_level=1)


def _stack_max_and_argmax(probabilities: Tensor) -> Tensor:
    maxima, indices = probabilities.max(0)
    return torch.stack([maxima, indices.to(maxima.dtype)])

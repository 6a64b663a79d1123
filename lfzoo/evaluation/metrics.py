"""The papers' metrics, from one confusion matrix over a full split."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lfzoo.classes import IGNORE
from lfzoo.errors import LFZooValueError

EDGE_RADIUS = 3
"""A pixel is near an edge if another class lies within this many pixels."""


def _dilate_in_place(values: NDArray[np.uint8]) -> NDArray[np.uint8]:
    for _ in range(EDGE_RADIUS):
        for lines in (values, values.T):
            pair_maxima = np.maximum(lines[:-1], lines[1:])
            lines[:-1] = pair_maxima
            np.maximum(lines[1:], pair_maxima, out=lines[1:])
    return values


def compute_edge_mask(labels: Tensor) -> Tensor:
    """Return a mask of the pixels near an edge between two labelled classes.

    Args:
        labels: `[H, W]`, with 255 for unknown.
    """
    # In uint8, adding 1 and inverting both map 255 to 0, so the dilation ignores it.
    values = labels.byte().cpu().numpy()
    max_plus_one = _dilate_in_place(values + 1)
    min_label = ~_dilate_in_place(~values)
    return torch.from_numpy((max_plus_one > 0) & (max_plus_one - 1 > min_label))


def _to_percent(value: Tensor) -> float | None:
    return None if value.isnan() else 100 * float(value)


def _compute_iou(confusion_counts: Tensor) -> Tensor:
    """Map `[..., C, C + 1]` to `[..., C]`, with NaN where the union is empty."""
    intersection = confusion_counts.diagonal(dim1=-2, dim2=-1)
    return intersection / (
        confusion_counts.sum(-2)[..., :-1] + confusion_counts.sum(-1) - intersection
    )


class Confusion:
    """Counts pixels by true class (rows) and predicted class (columns).

    Args:
        class_names: The C classes.
        empty_classes_count: Score a class with a zero denominator as 0, instead of omitting it.

    Attributes:
        counts: `[2, C, C + 1]`: over all labelled pixels, and over those near edges. The last
            column counts predictions of 255, which stands for any class that is not scored.
        pixel_count: The number of pixels added, unlabelled ones included.
    """

    def __init__(self, class_names: Sequence[str], empty_classes_count: bool = False) -> None:
        self.class_names = tuple(class_names)
        self.empty_classes_count = empty_classes_count
        self.counts = torch.zeros(2, len(class_names), len(class_names) + 1, dtype=torch.float64)
        self.pixel_count = torch.zeros((), dtype=torch.float64)

    def add(self, predicted: Tensor, labels: Tensor) -> float | None:
        """Count one scene or a batch.

        Args:
            predicted: The predicted labels, `[H, W]` or `[B, H, W]`, from 0.
            labels: The ground truth, of the same shape, with 255 for unknown.

        Returns:
            The mIoU of these pixels alone, or None if none is labelled.
        """
        if predicted.shape != labels.shape or labels.ndim not in (2, 3):
            raise LFZooValueError(
                "predicted and labels must have the same shape, [H, W] or [B, H, W], "
                f"got {list(predicted.shape)} and {list(labels.shape)}"
            )
        batches = [maps.cpu().reshape(-1, *maps.shape[-2:]) for maps in (predicted, labels)]
        counts = torch.stack(list(map(self._count_pixels, *batches))).sum(0)
        self.counts += counts
        self.pixel_count += labels.numel()
        return _to_percent(_compute_iou(counts[0]).nanmean())

    def _count_pixels(self, predicted_labels: Tensor, labels: Tensor) -> Tensor:
        class_count = len(self.class_names)
        for name, values in (("predicted", predicted_labels.numpy()), ("labels", labels.numpy())):
            if values.min() < 0 or ((values >= class_count) & (values != IGNORE)).any():
                raise LFZooValueError(
                    f"{name} must be from 0 to {class_count - 1}, or {IGNORE} for unknown, "
                    f"got values from {values.min()} to {values.max()}"
                )
        rows = np.minimum(labels.byte().numpy(), class_count)
        columns = np.minimum(predicted_labels.byte().numpy(), class_count)
        size = np.int32(class_count + 1)
        indices = (compute_edge_mask(labels).numpy() * size + rows) * size + columns
        interior, edge = np.bincount(indices.ravel(), minlength=2 * size**2).reshape(2, size, size)
        return torch.from_numpy(np.stack([interior + edge, edge])[:, :class_count]).double()

    def scores(self, class_mask: Tensor | None = None) -> dict[str, Any]:
        """Compute the scores of all pixels added.

        Args:
            class_mask: bool `[2, C]`: the classes to score, over all pixels and near edges.

        Returns:
            `acc`, `macc`, `miou`, `edge_miou` and each class's `iou`, in percent or None, and
            `pixel_coverage`, the fraction of the pixels that were scored.
        """
        counts = self.counts[0]
        recall = counts.diag() / counts.sum(1)
        iou = _compute_iou(self.counts)
        if self.empty_classes_count:
            recall, iou = recall.nan_to_num(), iou.nan_to_num()
        if class_mask is not None:
            recall, iou = recall.where(class_mask[0], torch.nan), iou.where(class_mask, torch.nan)
        return {
            "acc": _to_percent(counts.trace() / counts.sum()),
            "macc": _to_percent(recall.nanmean()),
            "miou": _to_percent(iou[0].nanmean()),
            "edge_miou": _to_percent(iou[1].nanmean()),
            "iou": dict(zip(self.class_names, map(_to_percent, iou[0]), strict=True)),
            "pixel_coverage": float(counts.sum() / self.pixel_count.clamp(min=1)),
        }

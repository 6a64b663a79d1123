"""Cross-entropy with online hard example mining."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.classes import IGNORE

_LOSS_THRESHOLD = -math.log(0.7)
_MIN_COUNT_DIVISOR = 16


def compute_hard_pixel_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the mean cross-entropy of the pixels whose true class has a probability below 0.7.

    If those are fewer than 1/16 of the labelled pixels, the 1/16 with the highest loss are used.

    Args:
        logits: `[B, C, H, W]`.
        labels: `[B, H, W]`; 255 is ignored.

    Returns:
        A scalar, which is 0 for a batch without labels.
    """
    losses = F.cross_entropy(logits, labels.long(), ignore_index=IGNORE, reduction="none").flatten()
    # Masks instead of indexing, whose output size would need a host synchronisation.
    is_hard = losses > _LOSS_THRESHOLD
    min_count = (labels != IGNORE).sum() // _MIN_COUNT_DIVISOR
    top_losses = losses.topk(len(losses) // _MIN_COUNT_DIVISOR).values
    is_top = torch.arange(len(top_losses), device=losses.device) < min_count
    return torch.where(
        is_hard.sum() < min_count,
        _compute_masked_mean(top_losses, is_top),
        _compute_masked_mean(losses, is_hard),
    )


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)

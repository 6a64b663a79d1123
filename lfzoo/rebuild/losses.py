"""Losses for partial labels, which allow a set of classes at each pixel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.classes import IGNORE
from lfzoo.ops.image import list_shifted_maps, resize, resize_nearest
from lfzoo.rebuild.photos import CLASS_COUNT, create_likelihood_table

# Rare classes have larger weights, since the score is a mean over classes.
_CLASS_WEIGHTS = (1.3, 0.8, 1.5, 1.5, 1.3, 2.0, 0.8, 1.1, 1.7, 0.8, 0.9, 1.2, 1.5, 0.8)
_LIKELIHOODS = create_likelihood_table()


def compute_partial_label_loss(
    logits: Tensor, labels: Tensor, teacher_probabilities: Tensor, *, emphasise_edges: bool = False
) -> Tensor:
    """Return the cross-entropy against the teacher, restricted to what the labels allow.

    Args:
        logits: `[B, C, h, w]`.
        labels: Partial labels `[B, H, W]`, which are resized to the logits.
        teacher_probabilities: `[B, C, h', w']`.
        emphasise_edges: Weight pixels near a class edge five times as much, and use the
            teacher, which is coarse, only where the labels allow several classes.
    """
    size = logits.shape[2:]
    labels = resize_nearest(labels, size).long()
    likelihoods = F.embedding(labels, _LIKELIHOODS.to(labels.device)).permute(0, 3, 1, 2)
    label_weights = [*_CLASS_WEIGHTS, *[0.6] * (IGNORE - CLASS_COUNT), 0.4]
    weights = logits.new_tensor(label_weights, dtype=torch.float32)[labels]
    log_probabilities = logits.contiguous().float().log_softmax(1)
    with torch.no_grad():
        prior = resize(teacher_probabilities, size)
        target = (prior + 1e-6) * likelihoods
        target /= target.sum(1, keepdim=True)
        if emphasise_edges:
            neighbours = torch.cat(list_shifted_maps(labels[:, None].float(), dilation=2), dim=1)
            is_edge = ((neighbours != labels[:, None]) & (neighbours != IGNORE)).any(1)
            weights *= 0.6 + 2.4 * (is_edge & (labels < CLASS_COUNT))
        else:
            target.lerp_(prior, 0.2)
    return -(log_probabilities * target.mul_(weights[:, None])).sum() / labels.numel()


def compute_upsampled_loss(logits: Tensor, labels: Tensor, teacher_probabilities: Tensor) -> Tensor:
    """Return the loss of coarse logits at three times their size, which resolves thin objects."""
    upsampled = resize(logits.float(), [3 * length for length in logits.shape[2:]])
    return compute_partial_label_loss(upsampled, labels, teacher_probabilities)

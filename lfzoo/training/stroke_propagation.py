"""Extend strokes over the surfaces that they lie on."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.classes import IGNORE

_FEATURE_WEIGHT = 10.0
_DISPARITY_WEIGHT = 3.0
_SELF_EXPONENT = 0.25
_MIN_CONFIDENCE = 0.6


def propagate_probabilities(probabilities: Tensor, features: Tensor, disparity: Tensor) -> Tensor:
    """Return pseudo-labels for N pixels of a scene, by a vote among the pixels on one surface.

    The affinity of two pixels rises with the cosine similarity of their features and falls with
    their difference in disparity, so a vote does not cross a depth edge.

    Args:
        probabilities: Those of a classifier that was fitted to the strokes, `[N, C]`.
        features: `[N, D]`.
        disparity: Standardised disparity, `[N, 1]`.

    Returns:
        `[N]`, with 255 where the vote is ambiguous.
    """
    directions = F.normalize(features - features.mean(0), dim=1)
    similarity = directions @ directions.T
    disparity_distance = (disparity - disparity.T).abs()
    affinity = (_FEATURE_WEIGHT * similarity - _DISPARITY_WEIGHT * disparity_distance).softmax(1)
    # A pixel's own prediction counts too, which preserves thin objects.
    votes = (affinity @ probabilities) * probabilities**_SELF_EXPONENT
    confidence, labels = F.normalize(votes, p=1, dim=1).max(1)
    return torch.where(confidence > _MIN_CONFIDENCE, labels, IGNORE)

"""Fit a linear adapter to labelled pixels: a merge of the source classes, then convex probes.

An adapter has a `mixer`, whose `weight[c, k]` is the log weight of source class `k` in class `c`,
and named `probes`, 1x1 convolutions whose outputs are added to the mixer's logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.training.feature_cache import Features

# Pseudo-counts, as fractions of the labelled pixels.
_MIN_COUNT = 1e-5
_SIMILAR_CLASS_COUNT = 2e-3
_NAME_MATCH_COUNT = 1e-2
_CORRELATION_WEIGHT = 8.0
# A class's L2 penalty falls geometrically from the first value to the second, as the initial
# model's error rises from 0 to `_UNKNOWN_CLASS_ERROR`.
_PENALTY_RANGE = (3e-2, 2e-7)
_UNKNOWN_CLASS_ERROR = 0.4
_ITERATION_COUNT = 15
_MEAN_CURVATURE = 0.1


def estimate_class_mixture(
    source_logits: Tensor,
    labels: Tensor,
    pixel_weights: Tensor,
    matching_indices: Sequence[int | None],
) -> Tensor:
    """Return `[C, K]`: the probability of each class, given each source class.

    Args:
        source_logits: The pretrained model's output at N labelled pixels, `[N, K]`.
        labels: `[N]`.
        pixel_weights: `[N]`, with the sum 1.
        matching_indices: For each class, the source class of the same name, or None.
    """
    # Sharpening removes the small probabilities that would outvote an absent source class.
    probabilities = (2 * source_logits).softmax(1)
    counts = probabilities.new_zeros(len(matching_indices), source_logits.shape[1])
    counts.index_add_(0, labels, probabilities * pixel_weights[:, None])

    # A source class under no label follows those with correlated logits: sidewalk follows road.
    correlation = (source_logits - source_logits.mean(1, keepdim=True)).T.corrcoef().nan_to_num()
    similarity = (_CORRELATION_WEIGHT * correlation).exp().fill_diagonal_(0)
    observed_mixture = counts / (counts.sum(0) + 1e-2)
    counts += _SIMILAR_CLASS_COUNT * F.normalize(observed_mixture @ similarity, p=1, dim=0)
    for class_index, source_index in enumerate(matching_indices):
        if source_index is not None:
            counts[class_index, source_index] += _NAME_MATCH_COUNT
    return F.normalize(counts + _MIN_COUNT, p=1, dim=0)


def compute_class_penalties(logits: Tensor, labels: Tensor) -> Tensor:
    """Return `[C]`: a high penalty for the classes that `logits` `[N, C]` already predict well."""
    errors = 1 - logits.softmax(1).gather(1, labels[:, None])[:, 0]
    classes = labels.unique()
    class_errors = logits.new_zeros(logits.shape[1])
    # The median ignores the errors at class boundaries.
    class_errors[classes] = torch.stack([errors[labels == index].median() for index in classes])
    class_errors = class_errors.clamp(min=class_errors[classes].mean())
    max_penalty, min_penalty = _PENALTY_RANGE
    exponents = (class_errors / _UNKNOWN_CLASS_ERROR).clamp(max=1)
    return max_penalty * (min_penalty / max_penalty) ** exponents


def solve_logistic_regression(
    inputs: Tensor, offsets: Tensor, labels: Tensor, pixel_weights: Tensor, penalties: Tensor
) -> Tensor:
    """Minimise the weighted cross-entropy of `offsets + inputs @ weight`, with an L2 penalty.

    Args:
        inputs: `[N, D]`.
        offsets: `[N, C]`.
        labels: `[N]`.
        pixel_weights: `[N]`, with the sum 1.
        penalties: `[C]`, for each column of the weight.

    Returns:
        The weight, `[D, C]`.
    """
    # In the basis that whitens the inputs, L-BFGS needs few iterations.
    variances, basis = torch.linalg.eigh(inputs.T @ (inputs * pixel_weights[:, None]))
    scales = (_MEAN_CURVATURE * variances.clamp(min=0)[:, None] + penalties).rsqrt()
    coordinates = torch.zeros_like(scales, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [coordinates], max_iter=_ITERATION_COUNT, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_objective() -> Tensor:
        optimiser.zero_grad()
        weight = basis @ (scales * coordinates)
        losses = F.cross_entropy(offsets + inputs @ weight, labels, reduction="none")
        objective = losses @ pixel_weights + (penalties * weight.square()).sum() / 2
        objective.backward()
        return objective

    optimiser.step(compute_objective)
    return basis @ (scales * coordinates.detach())


@torch.no_grad()
def compute_adapter_logits(adapter: Any, pixels: Features) -> Tensor:
    """Return `[N, C]` for the inputs `[N, channels]` in `pixels`, named after their layers."""
    layers = {"mixer": adapter.mixer, **adapter.probes}
    logits = sum(layer(pixels[name].T[None, ..., None]) for name, layer in layers.items())
    return logits[0, ..., 0].T.contiguous()  # type: ignore[index]


@torch.no_grad()
def fit_probes(adapter: Any, pixels: Features, pixel_weights: Tensor, penalties: Tensor) -> None:
    """Add to the probes the correction that best fits `pixels["labels"]`, with L2 `penalties`."""
    labels = pixels["labels"]
    offsets = compute_adapter_logits(adapter, pixels)
    # Each probe's input gets a total variance of 1, so that one penalty suits them all.
    means = {name: pixels[name].mean(0) for name in adapter.probes}
    scales = {name: pixels[name].var(0).sum().sqrt().clamp(min=0.1) for name in adapter.probes}
    blocks = [(pixels[name] - means[name]) / scales[name] for name in adapter.probes]
    inputs = F.pad(torch.cat(blocks, dim=1), [0, 1], value=1.0)
    weight = solve_logistic_regression(inputs, offsets, labels, pixel_weights, penalties)
    adapter.mixer.bias += weight[-1]
    block_weights = weight[:-1].split([block.shape[1] for block in blocks])
    for (name, probe), block_weight in zip(adapter.probes.items(), block_weights, strict=True):
        probe.weight += (block_weight / scales[name]).T[..., None, None]
        probe.bias -= means[name] @ block_weight / scales[name]

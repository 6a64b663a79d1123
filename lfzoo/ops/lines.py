"""Determine from their content whether a sequence of images is a line of views.

All functions take the green channel of the images, uint8 `[N, 1, H, W]`, in sequence order.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.occlusion import compute_matching_costs, downsample_and_normalise
from lfzoo.ops.parallax import score_parallax

_AXIS_STEPS = ((0, 1), (1, 0))


def select_probe_indices(view_count: int) -> list[int]:
    """Return the indices of central views that would span the end of a row in a square grid.

    Args:
        view_count: The length of the sequence.
    """
    side_length = math.ceil(math.sqrt(view_count))
    if side_length**2 != view_count:
        return [i for i in range(view_count) if abs(i - view_count // 2) <= side_length + 1]
    middle = side_length // 2
    neighbours = [i for i in (middle - 1, middle, middle + 1) if i < side_length]
    block = [row * side_length + column for row in neighbours for column in neighbours]
    row_start = middle * side_length
    row_ends = (row_start - 1, row_start, row_start + side_length - 1, row_start + side_length)
    return sorted({i for i in (*block, *row_ends) if i < view_count})


def is_monotonic(
    views: Tensor, view_indices: Sequence[int], view_count: int, max_ratio: float = 1.2
) -> bool | None:
    """Return whether views differ more the further apart their indices are, as on a line.

    In a grid, a view resembles the one a row later, and differs from the next at the end of a row.

    Args:
        views: uint8 `[N, 1, H, W]`.
        view_indices: Their ascending indices in the sequence.
        view_count: The length of the sequence.
        max_ratio: The factor by which a view may differ more than one that is further away.

    Returns:
        None if the views are all similar, or all dissimilar.
    """
    if len(views) < 3:
        return None
    grey = downsample_and_normalise(views, max(1, min(views.shape[-2:]) // 40))
    features = F.normalize(grey.flatten(1)).double()
    distances = (torch.cdist(features, features) + 1e-4).tolist()
    side_length = math.ceil(math.sqrt(view_count))
    steps: list[float] = []
    row_end_steps: list[float] = []
    for i, (index, next_index) in enumerate(itertools.pairwise(view_indices)):
        if next_index == index + 1:
            (steps if next_index % side_length else row_end_steps).append(distances[i][i + 1])
    median_step = float(torch.tensor(steps).median())
    if side_length**2 == view_count and max(row_end_steps, default=0) > 1.5 * median_step:
        return False
    for first, between, last in itertools.combinations(range(len(views)), 3):
        inner_distance = max(distances[first][between], distances[between][last])
        if inner_distance > max_ratio * distances[first][last]:
            return False
    return True if distances[0][-1] > 1.25 * median_step else None


def find_motion_axis(views: Tensor) -> int | None:
    """Return the image axis along which the camera translates.

    Args:
        views: uint8 `[N, 1, H, W]`, with N at least 2.

    Returns:
        0 for horizontal, 1 for vertical, and None if the camera is static, advances or rolls.
    """
    middle = min(len(views) // 2, len(views) - 2)
    adjacent_pair = views[middle : middle + 2]
    candidate_offsets = torch.tensor(_AXIS_STEPS, dtype=torch.float32)[:, None]
    for pair in (adjacent_pair, views[[0, -1]]):
        scores = score_parallax(pair, candidate_offsets)
        if scores is not None and scores.max() > 0.8:
            return int(scores.argmax())
    # A stereo pair's disparity can reach a quarter of the width.
    height, width = views.shape[-2:]
    first, second = downsample_and_normalise(adjacent_pair, max(1, min(width // 96, height // 8)))
    costs = [
        float(compute_matching_costs(first, {step: second}, range(-24, 25)).amin(0).mean())
        for step in _AXIS_STEPS
    ]
    return costs.index(min(costs)) if min(costs) < 0.7 * max(costs) else None


def is_dense_line(distant_views: Tensor, adjacent_views: Tensor) -> bool:
    """Return whether a sequence is a line whose alignment errors exceed one step's parallax.

    Args:
        distant_views: Five views, evenly spaced over the sequence.
        adjacent_views: At least five consecutive views.
    """
    if not is_monotonic(distant_views, range(5), 5):
        return False
    axis = find_motion_axis(distant_views)
    if axis is None:
        return False
    # In a grid, distant views advance from row to row, but adjacent ones along a row.
    adjacent_axes = [find_motion_axis(adjacent_views[i : i + 2]) for i in range(4)]
    return adjacent_axes.count(1 - axis) < 3


def is_focal_stack(views: Tensor) -> bool:
    """Return whether the focus moves from one region to another between two images.

    Args:
        views: The first and last image of a sequence, uint8 `[2, 1, H, W]`.
    """
    grey = downsample_and_normalise(views, max(1, min(views.shape[-2:]) // 512))
    if min(grey.shape[-2:]) < 32:
        return False

    def average_cells(maps: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(maps, 8).flatten(1)

    def compute_edge_energy(maps: Tensor) -> Tensor:
        return average_cells(maps.diff(dim=-1).square()) + average_cells(maps.diff(dim=-2).square())

    # Only cells with equal coarse content are compared, since parallax changes the content too.
    coarse = F.adaptive_avg_pool2d(grey, 24)
    coarse_energy = compute_edge_energy(coarse) + 1e-4
    is_static = average_cells(coarse.diff(dim=0).square())[0] < coarse_energy.amin(0) / 2
    sharpness = (compute_edge_energy(grey) + 1e-4).log()
    change = (sharpness[1] - sharpness[0])[is_static]
    return bool(len(change) >= 32 and min((change > 0.7).sum(), (change < -0.7).sum()) >= 5)

"""Score candidate camera offsets by how well they explain the motion between views.

All functions take the green channel of some views, uint8 `[N, 1, H, W]`, with the reference view
first. `candidate_offsets` is float32 `[K, N - 1, 2]`: for each of K hypotheses, the offsets from
the reference view to the others. Hypothesis 0 is the stored order.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.image import blur_3x3
from lfzoo.ops.occlusion import compute_matching_costs, downsample_and_normalise

MIN_FIT_SCORE = 0.5
"""The score below which a hypothesis does not explain the motion."""

_PATCH_SIZE = 8
_WORKING_SIZE = 96


def _downsample_views(views: Tensor) -> Tensor:
    """Return float views whose shorter side is at most about twice `_WORKING_SIZE`."""
    box_size = max(1, min(views.shape[-2:]) // _WORKING_SIZE)
    stride = 2 if box_size >= 4 else 1
    return F.avg_pool2d(views[..., ::stride, ::stride].float(), box_size // stride)


def _compute_gradients(grey_views: Tensor) -> Tensor:
    """Return the central differences `[2, N, H - 2, W - 2]` of `[N, 1, H, W]`, vertical first."""
    vertical = grey_views[:, 0, 2:, 1:-1] - grey_views[:, 0, :-2, 1:-1]
    horizontal = grey_views[:, 0, 1:-1, 2:] - grey_views[:, 0, 1:-1, :-2]
    return torch.stack([vertical, horizontal]).div_(2)


def _extract_patches(maps: Tensor) -> Tensor:
    """Return `[N, H, W]` as zero-mean patches `[P, N, 64]`, which cancels brightness offsets."""
    patches = maps.unfold(-2, _PATCH_SIZE, _PATCH_SIZE).unfold(-2, _PATCH_SIZE, _PATCH_SIZE)
    patches = patches.flatten(-4, -3).flatten(-2)
    return (patches - patches.mean(-1, keepdim=True)).transpose(0, 1)


def _fit_linear_model(grey: Tensor, candidate_offsets: Tensor) -> tuple[float, Tensor]:
    """Return the fraction of the views' differences that is motion, and each hypothesis's score.

    To first order, a view minus the reference is the disparity times the image gradient along the
    view's offset. One disparity per patch is compared with a free translation per patch and view.
    """
    gradients = _extract_patches(_compute_gradients(grey.mean(0, keepdim=True))[:, 0])
    differences = _extract_patches(grey[1:, 0, 1:-1, 1:-1] - grey[:1, 0, 1:-1, 1:-1])
    structure = gradients @ gradients.mT
    gradient_energy = structure.diagonal(dim1=1, dim2=2).sum(1)
    structure.diagonal(dim1=1, dim2=2).add_(0.01 * gradient_energy[:, None] + 1e-6)
    projections = differences @ gradients.mT
    # The weights stop a few patches of high contrast from dominating.
    total_energy = differences.square().sum((1, 2))
    weights = 1 / (total_energy + total_energy.mean() / 4 + 1e-9)
    motion_energy = ((projections @ structure.inverse()) * projections).sum((1, 2))
    fitted_energy = (projections.flatten(1) @ candidate_offsets.flatten(1).T).square()
    fitted_energy /= structure.flatten(1) @ (candidate_offsets.mT @ candidate_offsets).flatten(1).T
    motion = float(weights @ motion_energy)
    if motion == 0 or motion_energy.sum() < 1e-5 * (len(grey) - 1) * gradient_energy.sum():
        return 0.0, candidate_offsets.new_zeros(len(candidate_offsets))
    return motion / float(weights @ total_energy), weights @ fitted_energy / motion


def _score_by_gradients(views: Tensor, candidate_offsets: Tensor) -> Tensor | None:
    """Fit the linear model on an image pyramid. Return None without measurable motion."""
    grey = _downsample_views(views)
    fits: list[tuple[float, Tensor]] = []
    for _ in range(3):
        grey = blur_3x3(grey, 0.25)
        fits.append(_fit_linear_model(grey, candidate_offsets))
        grey = grey[..., ::2, ::2]
        if fits[-1][0] > 0.8 or min(grey.shape[-2:]) < 2 * _PATCH_SIZE + 2:
            break
    motion_fraction, scores = max(fits, key=lambda fit: fit[0])
    # Noise lowers the fraction, but eight views do not agree on one hypothesis by chance.
    views_agree = motion_fraction > 0.2 and len(views) > 8 and scores.max() > 0.55
    return scores if motion_fraction > 0.4 or views_agree else None


def _score_by_matching(views: Tensor, candidate_offsets: Tensor) -> Tensor | None:
    """Sweep planes, for parallax too wide for gradients. Return None if all hypotheses tie."""
    height, width = views.shape[-2:]
    box_size = max(1, min(max(height, width) // 64, min(height, width) // _PATCH_SIZE))
    grey = downsample_and_normalise(views, box_size)
    # Only the first four hypotheses are swept: the others are snake orders, which are rare.
    steps = candidate_offsets[:4].div(candidate_offsets[0].abs().max()).round().int()
    mean_costs = []
    for offsets in steps.tolist():
        other_views = {(du, dv): view for (du, dv), view in zip(offsets, grey[1:], strict=True)}
        costs = compute_matching_costs(grey[0], other_views, range(-10, 11))
        mean_costs.append(costs.amin(0).mean() + 1e-3)
    scores = min(mean_costs) / torch.stack(mean_costs)
    if scores.min() > 0.6:
        return None
    if scores[0] > 0.6:  # no other hypothesis is distinctly better than the stored order
        scores[0] = 1
    return F.pad(scores, (0, len(candidate_offsets) - len(scores)))


def score_parallax(views: Tensor, candidate_offsets: Tensor) -> Tensor | None:
    """Score each hypothesis by the fraction of the motion that it explains.

    Args:
        views: uint8 `[N, 1, H, W]`.
        candidate_offsets: `[K, N - 1, 2]`.

    Returns:
        `[K]` in 0..1, or None if no motion is measurable.
    """
    if min(views.shape[-2:]) < _PATCH_SIZE + 2:
        return None
    scores = _score_by_gradients(views, candidate_offsets)
    if scores is not None and scores.max() >= MIN_FIT_SCORE:
        return scores
    matching_scores = _score_by_matching(views, candidate_offsets)
    return scores if matching_scores is None else matching_scores


def _warp_views(views: Tensor, affine_transforms: Tensor) -> Tensor:
    coordinates = F.affine_grid(affine_transforms, [*views.shape], align_corners=False)
    return F.grid_sample(views, coordinates, padding_mode="border", align_corners=False)


def _fit_affine_motion(grey_views: Tensor) -> Tensor:
    """Return the transforms `[N, 2, 3]` onto the first view, by coarse-to-fine Lucas-Kanade."""
    transforms = torch.eye(2, 3, dtype=grey_views.dtype).repeat(len(grey_views), 1, 1)
    for box_size in (4, 2, 2, 1):
        level = blur_3x3(F.avg_pool2d(grey_views, box_size), 0.25)
        height, width = level.shape[-2:]
        identity = F.affine_grid(transforms[:1], [1, 1, height, width], align_corners=False)
        basis = F.pad(identity[0, 1:-1, 1:-1], (0, 1), value=1).flatten(0, 1)
        vertical, horizontal = _compute_gradients(level[:1]).flatten(1)[..., None]
        jacobian = torch.cat([horizontal * basis * width / 2, vertical * basis * height / 2], 1)
        residuals = (_warp_views(level, transforms) - level[:1])[:, 0, 1:-1, 1:-1].flatten(1)
        hessian = jacobian.T @ jacobian
        hessian.diagonal().add_(1e-4 * hessian.trace() + 1e-6)
        transforms[1:] -= (residuals[1:] @ jacobian @ hessian.inverse()).unflatten(1, (2, 3))
    return transforms


def score_relative_parallax(
    views: Tensor, candidate_offsets: Tensor
) -> tuple[Tensor | None, Tensor]:
    """Score each hypothesis on the motion that remains after an affine alignment of each view.

    A calibration error moves a view as a unit, so only depth differences contribute here.

    Args:
        views: uint8 `[N, 1, H, W]`.
        candidate_offsets: `[K, N - 1, 2]`.

    Returns:
        The scores `[K]` in 0..1, or None if the scene is flat or no motion is measurable, and the
        translations `[N - 1, 2]` that the alignment removed, up to a common factor.
    """
    if min(views.shape[-2:]) < 4 * _PATCH_SIZE:
        return None, torch.zeros_like(candidate_offsets[0])
    grey = downsample_and_normalise(_downsample_views(views), 1)
    transforms = _fit_affine_motion(grey)
    aligned = blur_3x3(_warp_views(grey, transforms), 0.25)[..., 3:-3, 3:-3]
    motion_fraction, scores = _fit_linear_model(aligned, candidate_offsets)
    translations = transforms[1:, :, 2].flip(1) * transforms.new_tensor(grey.shape[-2:])
    return (scores if motion_fraction > 0.4 else None), translations


def is_on_lattice(view_translations: Tensor, grid_length: int) -> bool:
    """Return whether translations are integer multiples of one step, unlike calibration errors.

    Args:
        view_translations: `[N, 2]`. Fewer than eight can be multiples by chance, and return False.
        grid_length: The length of the grid's longer axis, which bounds the multiples.
    """
    values = view_translations.flatten()
    if len(view_translations) < 8 or not values.any():
        return False
    for max_multiple in range(1, min(grid_length, 32)):
        multiples = (values * max_multiple / values.abs().max()).round()
        step = (values @ multiples) / (multiples @ multiples)
        # Random translations leave a root mean square of 0.29.
        if (values / step - multiples).square().mean().sqrt() < 0.16:
            return True
    return False


def are_unrelated(views: Tensor) -> bool:
    """Return whether most views show a different scene than the first.

    Args:
        views: uint8 `[N, 1, H, W]`.
    """
    cells = F.adaptive_avg_pool2d(_downsample_views(views), 8).flatten(1)
    cells = cells - cells.mean(1, keepdim=True)
    is_similar = F.cosine_similarity(cells[1:], cells[:1]) > 0.7
    return bool(cells[0].std() > 10 and 2 * is_similar.sum() < len(is_similar))

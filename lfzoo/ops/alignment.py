"""Remove the residual misalignment and exposure differences of a rectified rig's views.

A patch's flow into a view is its disparity times the view's offset, plus the view's residual
shift, rotation and zoom. One robust least-squares fit over all views separates the two.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.errors import LFZooValueError
from lfzoo.ops.image import disable_autocast, split_into_chunks
from lfzoo.ops.tracking import Tracks, track_patches
from lfzoo.ops.views import CENTRE, Offset, Views, get_constant, to_float, to_uint8

MAX_ARRAY_VIEW_COUNT = 25
"""Larger grids come from one sensor or one moving camera, and are aligned only on request."""
MAX_MISALIGNMENT = 0.03
"""The largest correctable displacement, as a fraction of the longer side."""

_MIN_MISALIGNMENT = 0.12  # pixels; smaller values are within the measurement's bias
_MIN_GAIN_ERROR = 0.02
_MIN_INLIER_COUNT = 6
_OUTLIER_SCALES = (8.0, 2.0, 0.6, 0.2, 0.1, 0.1)  # pixels, for each reweighting


class Alignment(NamedTuple):
    """The residual errors of N views, relative to the centre view, which is among them."""

    transforms: Tensor
    """`[B, N, 4]`: shift in x and y, rotation and zoom, each as an RMS displacement in pixels."""
    gains: Tensor
    """`[B, N, 3]`: the factors that match each channel's exposure to the centre view's."""
    is_displaced: Tensor
    """`[B]`: whether a transform is significant."""
    needs_rectification: Tensor
    """`[B, N]`: whether a view shows the centre's scene, but cannot be aligned with it."""

    @property
    def misalignment(self) -> Tensor:
        """`[B, N]`: each view's RMS displacement in pixels."""
        return self.transforms.norm(dim=-1)


def is_camera_array(offsets: Sequence[Offset]) -> bool:
    """Return whether a rig with these views is aligned automatically."""
    return 1 < len(offsets) <= MAX_ARRAY_VIEW_COUNT


def align_views[LightField: (Tensor, Views)](lf: LightField) -> LightField:
    """Remove each view's residual shift, rotation, zoom and gain, relative to the centre view.

    The centre view and the plane of zero disparity stay as they are. An aligned light field is
    returned unchanged.

    Args:
        lf: Light fields `[B, U, V, 3, H, W]`, uint8 or float in 0..1, or `Views`.

    Returns:
        The aligned views, with the type, shape and dtype of `lf`.

    Raises:
        ValueError: If the views need rectification.
    """
    views = Views.from_grid(lf)
    if len(views.offsets) == 1:
        return lf
    alignment = estimate_alignment(views)
    validate_alignment(views, alignment)
    if not alignment.is_displaced.any() and (alignment.gains == 1).all():
        return lf
    aligned = apply_alignment(views, alignment)
    return aligned if isinstance(lf, Views) else aligned.pixels.view(lf.shape)


def validate_alignment(views: Views, alignment: Alignment) -> None:
    """Raise `ValueError` if `alignment` shows that `views` need rectification."""
    failed_indices = alignment.needs_rectification.any(0).nonzero()[:, 0].tolist()
    if failed_indices:
        raise LFZooValueError(
            f"the views need rectification: the view at offset {views.offsets[failed_indices[0]]} "
            "does not match the centre view within a shift, rotation or zoom of "
            f"{MAX_MISALIGNMENT * max(views.size):.0f} pixels. Calibrate and rectify the cameras, "
            "and check the grid and the order of the views"
        )


@torch.no_grad()
def estimate_alignment(views: Views) -> Alignment:
    """Measure the residual errors of two or more `views`. No control flow depends on pixels."""
    centre = to_float(views.centre).float()
    centre_index = views.offsets.index(CENTRE)
    others = views.among(offset for offset in views.offsets if offset != CENTRE)
    with disable_autocast(centre):
        flow_directions = get_constant([(-dv, -du) for du, dv in others.offsets], centre)
        grey = torch.stack([to_float(view).float().mean(1) for view in others.pixels.unbind(1)], 1)
        tracks = track_patches(centre.mean(1, keepdim=True), grey, flow_directions)
        transforms, inlier_weights, residuals = _fit_transforms(tracks, flow_directions, views.size)

        inlier_count = inlier_weights.sum(-1)
        is_measured = inlier_count >= _MIN_INLIER_COUNT
        transforms = _fix_zero_plane(transforms, flow_directions, is_measured)
        misalignment = transforms.norm(dim=-1)
        # Four parameters, and patches that overlap and often constrain one direction only.
        standard_error = (
            4 * (inlier_weights * residuals.square()).sum(-1).sqrt() / (inlier_count + 1)
        )
        is_displaced = (misalignment > _MIN_MISALIGNMENT + 2 * standard_error).any(1)

        textured_count = _compute_trace(tracks.information).square().sum(-1)
        is_unmatched = (inlier_count < 0.05 * textured_count) & (textured_count > 100)
        needs_rectification = is_unmatched & (tracks.thumbnail_correlations > 0.3)
        needs_rectification |= misalignment > MAX_MISALIGNMENT * max(views.size)
        gains = _estimate_gains(centre, others.pixels, tracks, inlier_weights)
        gains = gains.where(is_measured[..., None], 1)
        gains = gains.where((gains - 1).abs().amax((1, 2), keepdim=True) > _MIN_GAIN_ERROR, 1)

    def insert_centre(values: Tensor, centre_value: float) -> Tensor:
        centre_entry = torch.full_like(values[:, :1], centre_value)
        return torch.cat([values[:, :centre_index], centre_entry, values[:, centre_index:]], dim=1)

    return Alignment(
        insert_centre(transforms, 0),
        insert_centre(gains, 1),
        is_displaced,
        insert_centre(needs_rectification, False),
    )


def apply_alignment(views: Views, alignment: Alignment) -> Views:
    """Resample and scale `views` by `alignment`. No control flow depends on pixels."""
    height, width = views.size
    x = torch.arange(width, device=views.device) - (width - 1) / 2
    y = (torch.arange(height, device=views.device) - (height - 1) / 2)[:, None]
    radius = _compute_rms_radius(views.size)
    aligned = []
    for chunk in split_into_chunks(len(views.offsets), views.pixels[:, 0].numel(), views.pixels):
        pixels = to_float(views.pixels[:, chunk]).float()
        transforms = alignment.transforms[:, chunk].flatten(0, 1)[..., None, None]
        shift_x, shift_y, rotation, zoom = transforms.unbind(1)
        source_x = (x + shift_x + zoom * x / radius) - rotation * y / radius
        source_y = (y + shift_y + zoom * y / radius) + rotation * x / radius
        grid = torch.stack([source_x * (2 / width), source_y * (2 / height)], dim=-1)
        resampled = F.grid_sample(
            pixels.flatten(0, 1), grid.float(), padding_mode="border", align_corners=False
        )
        is_resampled = alignment.is_displaced[:, None] & (alignment.misalignment[:, chunk] > 0)
        pixels = resampled.view_as(pixels).where(is_resampled[..., None, None, None], pixels)
        pixels = (pixels * alignment.gains[:, chunk, :, None, None]).clamp(max=1)
        is_float = views.pixels.is_floating_point()
        aligned.append(pixels.to(views.pixels.dtype) if is_float else to_uint8(pixels))
    return Views(torch.cat(aligned, dim=1), views.offsets)


def _compute_rms_radius(size: tuple[int, int]) -> float:
    return ((size[0] ** 2 + size[1] ** 2) / 12) ** 0.5


def _compute_trace(matrices: Tensor) -> Tensor:
    return matrices[..., 0, 0] + matrices[..., 1, 1]


def _fit_transforms(
    tracks: Tracks, flow_directions: Tensor, size: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return transforms `[B, N, 4]`, and each track's inlier weight and residual `[B, N, K]`."""
    x, y = (tracks.positions / _compute_rms_radius(size)).unbind(-1)
    ones, zeros = torch.ones_like(x), torch.zeros_like(x)
    jacobians = torch.stack([ones, zeros, -y, x, zeros, ones, x, y], dim=-1).view(-1, 2, 4)
    view_count = len(flow_directions)
    view_identity = torch.eye(view_count, dtype=x.dtype, device=x.device)

    # Weighted products of the Jacobians (j), directions (d) and flows (f) of each track.
    information = tracks.information
    weighted_directions = (information * flow_directions[:, None, None]).sum(-1)
    weighted_flows = (information * tracks.flows[..., None, :]).sum(-1)
    jj = (jacobians.mT @ information @ jacobians)[:, 0].flatten(-2)
    jd = (jacobians * weighted_directions[..., None]).sum(-2)
    jf = (jacobians * weighted_flows[..., None]).sum(-2)
    dd = (weighted_directions * flow_directions[:, None]).sum(-1)
    df = (weighted_directions * tracks.flows).sum(-1)

    match_weights = 1 / (1 + ((1 - tracks.correlations) / 0.15) ** 4)
    weights = match_weights
    for outlier_scale in _OUTLIER_SCALES:
        # The normal equations, with each patch's disparity eliminated (a Schur complement).
        disparity_precision = (weights * dd).sum(1, keepdim=True) + 1e-6
        mean_disparity = (weights * df).sum(1, keepdim=True) / disparity_precision
        coupling = (weights[..., None] * jd).mT.flatten(1, 2)
        blocks = (weights @ jj).unflatten(-1, (4, 1, 4))
        matrix = (blocks * view_identity[:, None, :, None]).flatten(3).flatten(1, 2)
        step_sizes = 1 / (blocks.abs().sum((-2, -1)).flatten(1)[..., None] + 1)
        matrix = matrix - (coupling / disparity_precision) @ coupling.mT
        vector = (weights[..., None] * jf).sum(2).flatten(1)[..., None]
        vector = vector - coupling @ mean_disparity.mT
        solution = _solve_iteratively(matrix * step_sizes, vector * step_sizes)

        transforms = solution.view(-1, view_count, 4)
        disparity = mean_disparity - solution.mT @ coupling / disparity_precision
        errors = tracks.flows - torch.einsum("kij,bnj->bnki", jacobians, transforms)
        errors = errors - disparity[..., None] * flow_directions[:, None]
        variance = (errors * (information * errors[..., None, :]).sum(-1)).sum(-1).clamp(min=0)
        weights = match_weights / (1 + variance / outlier_scale**2)
    inlier_weights = (
        match_weights * _compute_trace(information) / (1 + (variance / 0.5**2).square())
    )
    return transforms, inlier_weights, variance.sqrt()


def _solve_iteratively(matrix: Tensor, vector: Tensor) -> Tensor:
    """Run 1,024 Richardson iterations by repeated squaring. Eigenvalues must lie in 0..1.

    Unlike `linalg.solve`, this exports to ONNX and leaves undetermined directions at zero.
    """
    power = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device) - matrix
    for _ in range(10):
        vector = torch.baddbmm(vector, power, vector)
        power = power @ power
    return vector


def _fix_zero_plane(transforms: Tensor, flow_directions: Tensor, is_measured: Tensor) -> Tensor:
    """Remove the shifts that equal a constant disparity, and reset the unmeasured views."""
    basis = F.pad(flow_directions, (0, 2)) * is_measured[..., None]
    disparity = (transforms * basis).sum((1, 2)) / basis.square().sum((1, 2)).clamp(min=1)
    return transforms * is_measured[..., None] - disparity[:, None, None] * basis


def _estimate_gains(
    centre: Tensor, views: Tensor, tracks: Tracks, inlier_weights: Tensor
) -> Tensor:
    """Return `[B, N, 3]`: the ratio of the colours at the two ends of the inlier tracks."""
    height, width = centre.shape[-2:]

    def sample_colours(image: Tensor, points: Tensor) -> Tensor:
        grid = torch.stack([points[..., 0] * (2 / width), points[..., 1] * (2 / height)], dim=-1)
        return F.grid_sample(image, grid[:, None], padding_mode="border", align_corners=False)

    expected = sample_colours(centre, tracks.positions.expand(len(centre), -1, -1))
    points = tracks.positions + tracks.flows
    actual = torch.cat(
        [
            sample_colours(to_float(views[:, index]).float(), points[:, index])
            for index in range(views.shape[1])
        ],
        dim=2,
    )
    weights = inlier_weights[:, None] * (torch.maximum(expected, actual) < 0.97)  # not saturated
    gains = torch.ones_like(actual[..., :1])
    for outlier_scale in (1.0, 0.03, 0.01):
        robust_weights = weights / (1 + ((actual * gains - expected) / outlier_scale).square())
        expected_sum = (robust_weights * expected).sum(-1, keepdim=True) + 0.1
        gains = expected_sum / ((robust_weights * actual).sum(-1, keepdim=True) + 0.1)
    return gains[..., 0].mT

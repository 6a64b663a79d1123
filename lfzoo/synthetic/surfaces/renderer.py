"""Cast the rays of any rig through batches of surfaces.

In the space of (y, x, disparity), the rays of one view are parallel. Each surface is therefore
painted once, as the centre view sees it, and a ray's intersection is a position in that image.
"""

import math
from collections.abc import Sequence
from dataclasses import fields
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.views import Offset, to_uint8
from lfzoo.synthetic.surfaces.layouts import SURFACE_COUNT, Surface

_OVERSAMPLING = 2
_ABSENT = Surface(disparity=-1e3, half_height=1, half_width=1, hole_threshold=-9)
_FIELD_NAMES = [field.name for field in fields(Surface)]
# A steeper plane would be edge-on in some view.
_MAX_SLOPE = 0.45


def _sample_noise(
    reference_maps: Tensor,
    spectral_exponent: Tensor | float,
    cutoff_frequency: Tensor | float,
    anisotropy: Tensor | float = 1.0,
) -> Tensor:
    """Return unit-variance noise `[N, 1, H, W]` whose amplitude falls as frequency**-exponent."""
    count, _, height, width = reference_maps.shape
    frequency_y = torch.fft.fftfreq(height, 1 / _OVERSAMPLING, device=reference_maps.device)[
        :, None
    ]
    frequency_x = torch.fft.rfftfreq(width, 1 / _OVERSAMPLING, device=reference_maps.device)
    frequency = torch.hypot(frequency_y * anisotropy**0.5, frequency_x / anisotropy**0.5)
    amplitude = (frequency + 0.006) ** -spectral_exponent * (
        -(frequency / cutoff_frequency).square()
    ).exp()
    amplitude = amplitude * (frequency > 0)
    phases = torch.randn(
        count, 1, height, width // 2 + 1, dtype=torch.cfloat, device=reference_maps.device
    )
    noise = torch.fft.irfft2(phases * amplitude, (height, width))
    return noise / (noise.std((2, 3), keepdim=True) + 1e-12)


def _compute_gradient(feature_maps: Tensor) -> tuple[Tensor, Tensor]:
    slope_y, slope_x = torch.gradient(feature_maps, spacing=1 / _OVERSAMPLING, dim=(2, 3))
    return slope_y, slope_x


def _paint_shape(surface_batch: SimpleNamespace, v: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coverage and a dome of unit height, at the surface's coordinates `(v, u)`."""
    radius = torch.hypot(v / surface_batch.half_height, u / surface_batch.half_width)
    to_rectangle = torch.minimum(
        surface_batch.half_height - v.abs(), surface_batch.half_width - u.abs()
    )
    to_ellipse = (1 - radius) * torch.minimum(surface_batch.half_height, surface_batch.half_width)
    noise = _sample_noise(v, 1.0, surface_batch.outline_frequency)
    outline = (
        to_rectangle.lerp(to_ellipse, surface_batch.roundness)
        + surface_batch.outline_roughness * noise
    )

    def compute_distance(field: Tensor) -> Tensor:
        return field / (torch.hypot(*_compute_gradient(field)) + 1e-4)

    def compute_bar_distance(position: Tensor, bar_width: Tensor) -> Tensor:
        return (
            bar_width / 2
            - (position % surface_batch.bar_period - surface_batch.bar_period / 2).abs()
        )

    bars = compute_bar_distance(u, surface_batch.bar_width + surface_batch.bar_taper * v)
    bars = bars.maximum(compute_bar_distance(v, surface_batch.crossbar_width))
    distance = compute_distance(outline).minimum(
        compute_distance(surface_batch.hole_threshold + noise)
    )
    edge_width = torch.empty_like(surface_batch.angle).uniform_(0.8, 1.5)
    coverage = (distance.minimum(bars) / edge_width + 0.5).clamp_(0, 1)
    dome = (1.1 - radius.square()).clamp_(min=0.02) ** 0.7
    bevel = (
        2 * to_rectangle / torch.minimum(surface_batch.half_height, surface_batch.half_width)
    ).clamp_(0, 1)
    return coverage, bevel.where(surface_batch.roundness == 0, dome)


def _paint_albedo(
    surface_batch: SimpleNamespace, v: Tensor, u: Tensor, smooth_noise: Tensor
) -> Tensor:
    """Return colours `[N, 3, H, W]`: noise, patches, tiles and lines over a base colour."""

    def sample_tint() -> Tensor:
        return 1 + surface_batch.colour_variation * torch.randn(len(v), 3, 1, 1, device=v.device)

    noise = _sample_noise(
        v, surface_batch.noise_exponent, surface_batch.noise_cutoff, surface_batch.noise_anisotropy
    )
    patch_noise = _sample_noise(
        v, 0.5 + surface_batch.noise_exponent.flip(0), surface_batch.noise_cutoff / 2
    )
    patches = (12 * (patch_noise - surface_batch.patch_threshold)).sigmoid_()
    scale = (1 + surface_batch.perspective * v).clamp_(min=0.02)
    rows = (
        v / scale / surface_batch.tile_height + surface_batch.tile_distortion * smooth_noise + 0.5
    )
    columns = (
        u / scale / surface_batch.tile_width
        + surface_batch.tile_distortion * smooth_noise.flip(2)
        + 0.5
    )
    phase = 12.9898 * rows.floor() + 78.233 * columns.floor() + 100 * surface_batch.red
    tiles = (phase.sin_() * 437.585) % 1 - 0.5
    lines = (torch.minimum(rows % 1, columns % 1) < surface_batch.line_fraction).float()

    texture = noise * (surface_batch.noise_contrast * sample_tint())
    texture.addcmul_(patches, surface_batch.patch_contrast * sample_tint())
    texture.addcmul_(tiles, surface_batch.tile_contrast * sample_tint())
    texture.addcmul_((tiles * 17) % 1 - 0.5, surface_batch.tile_contrast * (sample_tint() - 1))
    texture.addcmul_(lines, surface_batch.line_contrast * sample_tint())
    texture *= (surface_batch.contrast_variation * smooth_noise.flip(3)).clamp_(max=0.5).exp_()
    return texture.add_(
        torch.cat([surface_batch.red, surface_batch.green, surface_batch.blue], dim=1)
    )


def _blur_pixel(feature_maps: Tensor) -> Tensor:
    """Apply the camera's pixel filter to oversampled maps `[N, C, H, W]`."""
    padded = F.pad(feature_maps, [1] * 4, mode="replicate")
    return F.avg_pool2d(F.avg_pool2d(padded, 2, 1), 2, 1)


def _paint_surfaces(
    surface_batch: SimpleNamespace, size: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the colour, coverage, relief and specular light of N surfaces, `[N, C, 2H, 2W]`."""
    device = surface_batch.y.device
    y, x = ((torch.arange(_OVERSAMPLING * n, device=device) + 0.5) / _OVERSAMPLING for n in size)
    y, x = y[:, None] - surface_batch.y, x - surface_batch.x
    v = y * surface_batch.angle.cos() + x * surface_batch.angle.sin()
    u = x * surface_batch.angle.cos() - y * surface_batch.angle.sin()
    coverage, dome = _paint_shape(surface_batch, v, u)
    smooth_noise = _sample_noise(v, 2.2, 0.04)
    bumps = _sample_noise(v, 2.3, torch.empty_like(surface_batch.y).uniform_(0.02, 0.12))
    relief = surface_batch.dome_height * dome + surface_batch.relief_height * bumps

    slope_y, slope_x = _compute_gradient(relief)
    steepness = torch.hypot(slope_y, slope_x).mul_(coverage).mean((2, 3), keepdim=True)
    steepness = steepness / (coverage.mean((2, 3), keepdim=True) + 1e-6) + 1e-4
    normals = F.normalize(torch.cat([slope_y, slope_x, steepness.expand_as(relief)], dim=1), dim=1)
    light = torch.randn(len(v), 3, 1, 1, device=device)
    light[:, 2] = light[:, 2].abs() + 0.5
    incidence = (normals * F.normalize(light, dim=1)).sum(1, keepdim=True).clamp_(min=0)
    shininess = torch.empty_like(surface_batch.y).uniform_(1, 4).exp_()
    specular = surface_batch.highlight * incidence**shininess
    specular += surface_batch.reflection * _sample_noise(v, 1.6, 0.3 / shininess.flip(0).sqrt())

    # Each surface receives the shadows of those after it in its scene.
    silhouettes = F.avg_pool2d(coverage, 8).unflatten(0, (-1, SURFACE_COUNT))
    occluders = (silhouettes.sum(1, keepdim=True) - silhouettes.cumsum(1)).flatten(0, 1)
    occluders = F.avg_pool2d(occluders.roll((2, 3), (2, 3)), 3, 1, 1, count_include_pad=False)
    shadow = F.interpolate((-occluders).exp(), v.shape[2:], mode="bicubic")
    brightness = (1 + surface_batch.lighting * (incidence - 0.8)) * (
        1 + surface_batch.shadow * (shadow - 1)
    )
    brightness *= 1 + surface_batch.shading * smooth_noise
    colour = _paint_albedo(surface_batch, v, u, smooth_noise) * brightness
    return _blur_pixel(colour), coverage, relief, specular


def render_scenes(
    scenes: Sequence[Sequence[Surface]],
    offsets: Sequence[Offset],
    size: tuple[int, int],
    position_errors: Tensor,
) -> tuple[Tensor, Tensor]:
    """Render a batch of scenes. The textures come from torch's generator.

    Args:
        scenes: Up to `SURFACE_COUNT` surfaces each, roughly from far to near. The first must fill
            the image. Their disparity is per unit of the rig's radius.
        offsets: The views, starting with the centre.
        size: A view's height and width, each a multiple of 4.
        position_errors: `[B, N, 2]`, each view's error in (y, x), in pixels. It selects the device.

    Returns:
        uint8 views `[B, N, 3, H, W]`, and disparity `[B, H, W]` in pixels per view step.
    """
    device, (height, width) = position_errors.device, size
    padded_scenes = [[*scene, *[_ABSENT] * (SURFACE_COUNT - len(scene))] for scene in scenes]
    values = [[getattr(s, name) for name in _FIELD_NAMES] for scene in padded_scenes for s in scene]
    table = torch.tensor(values, dtype=torch.float32).to(device).T[..., None, None, None]
    surfaces = SimpleNamespace(**dict(zip(_FIELD_NAMES, table, strict=True)))
    colours, coverages, reliefs, speculars = _paint_surfaces(surfaces, size)

    radius = max(max(map(abs, offset)) for offset in offsets)
    directions = torch.tensor(offsets, dtype=torch.float32).to(device) / radius
    du, dv = directions.T[..., None, None]
    y = torch.arange(height, device=device)[:, None] + 0.5 + position_errors[..., 0, None, None]
    x = torch.arange(width, device=device) + 0.5 + position_errors[..., 1, None, None]
    origins = torch.stack(torch.broadcast_tensors(2 * x / width - 1, 2 * y / height - 1), dim=-1)
    grid_steps = torch.stack([2 * dv / width, 2 * du / height], dim=-1)

    def sample_at(feature_maps: Tensor, disparity: Tensor) -> Tensor:
        grid = torch.addcmul(origins, disparity[..., None], grid_steps).flatten(1, 2)
        sampled = F.grid_sample(feature_maps, grid, padding_mode="reflection", align_corners=False)
        return sampled.unflatten(2, (len(offsets), height))

    # Edges blend in linear light, under a tone curve that varies between scenes.
    gamma = torch.empty(len(scenes), 1, 1, 1, 1, device=device).uniform_(1, 2.4)
    image = torch.zeros(len(scenes), 3, len(offsets), height, width, device=device)
    depth_buffer = torch.full_like(image[:, 0], -math.inf)
    for index in range(max(map(len, scenes))):
        layer = slice(index, None, SURFACE_COUNT)
        slope_y, slope_x = surfaces.slope_y[layer], surfaces.slope_x[layer]
        ray_slope = slope_y * du + slope_x * dv
        flattening = (_MAX_SLOPE / ray_slope.abs().amax(1, keepdim=True)).clamp(max=1)
        plane = slope_y * (y - surfaces.y[layer]) + slope_x * (x - surfaces.x[layer])
        ray_factor = 1 / (1 - flattening * ray_slope)
        plane = (surfaces.disparity[layer] + flattening * plane) * ray_factor
        disparity = plane
        for _ in range(3):  # fixed-point iteration for the intersection with the relief
            disparity = plane.addcmul(sample_at(reliefs[layer], disparity)[:, 0], ray_factor)
        colour = sample_at(colours[layer], disparity)
        colour += sample_at(speculars[layer], disparity - surfaces.reflection_depth[layer])
        coverage = sample_at(coverages[layer], disparity) * (disparity > depth_buffer)[:, None]
        image.lerp_(colour.clamp_(0, 1.2).pow_(gamma), coverage)
        depth_buffer = disparity.where(coverage[:, 0] > 0.5, depth_buffer)
    return to_uint8(image.pow_(1 / gamma)).transpose(1, 2), depth_buffer[:, 0] / radius

"""Small simulated light fields with exact disparity, for any rig."""

import torch
import torch.nn.functional as F
from helpers import create_texture

from lfzoo.ops.views import Views, list_star_offsets, to_uint8

STAR = list_star_offsets([1, 2, 3, 4])


def create_albedo(seed, size, contrast=1.0, colour=(0.5, 0.5, 0.5)):
    """Return a function from positions `(y, x)` to the colours of an unbounded texture."""
    mean_colour = torch.tensor(colour)[:, None, None]
    texture = (create_texture(size, seed)[None] - 0.5) * contrast + mean_colour

    def sample_colours(y, x):
        grid = torch.stack([x / size[1], y / size[0]], dim=-1)[None] * 2 - 1
        return F.grid_sample(texture, grid, padding_mode="reflection", align_corners=False)[0]

    return sample_colours


def create_full_mask(y, x):
    return torch.ones_like(y, dtype=torch.bool)


def render_planes(surfaces, size, offsets=STAR, noise_std=0.0):
    """Return the views and disparity of `(plane, create_mask, albedo)` surfaces, farthest first.

    A plane `(a, b, c)` has the disparity `a + b * y + c * x`. Each pixel averages 3x3 rays.
    """
    y, x = torch.meshgrid(*[(torch.arange(3 * n) + 0.5) / 3 for n in size], indexing="ij")
    views = []
    for du, dv in offsets:
        image, visible_disparity = torch.zeros(3, *y.shape), torch.zeros_like(y)
        for (a, b, c), create_mask, albedo in surfaces:
            disparity = (a + b * y + c * x) / (1 - b * du - c * dv)
            position = y + disparity * du, x + disparity * dv
            is_hit = create_mask(*position)
            image = albedo(*position).where(is_hit, image)
            visible_disparity = disparity.where(is_hit, visible_disparity)
        views.append(F.avg_pool2d(image, 3))
        if (du, dv) == (0, 0):
            centre_disparity = visible_disparity[1::3, 1::3]
    pixels = torch.stack(views)
    pixels += noise_std * torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    return Views(to_uint8(pixels)[None], tuple(offsets)), centre_disparity


def render_box_scene(far, near, size=(72, 96), offsets=STAR):
    """Return the views and disparity of a box at disparity `near` before a wall at `far`."""

    def create_box_mask(y, x):
        return ((y / size[0] - 0.5).abs() < 0.25) & ((x / size[1] - 0.5).abs() < 0.17)

    wall = ((far, 0, 0), create_full_mask, create_albedo(0, size))
    box = ((near, 0, 0), create_box_mask, create_albedo(1, size))
    return render_planes([wall, box], size, offsets)


def render_textureless_street(noise_std=0.0):
    """Return the views, disparity and named masks of a street with a uniform sky, road and van."""
    size, horizon, far, slope = (120, 160), 56, -0.4, 0.028

    def create_uniform_albedo(*colour):
        return create_albedo(0, size, 0, colour)

    def get_upright_plane(foot_row):
        return far + slope * (foot_row - horizon), 0, 0

    def create_marking_mask(y, x):
        is_on_line = ((x - 80) / (y - 50).clamp(min=1) + 0.6) % 1.2 < 0.09
        return (y > horizon) & is_on_line

    road = (far - slope * horizon, slope, 0)
    surfaces = {
        "sky": ((far, 0, 0), create_full_mask, create_uniform_albedo(0.55, 0.7, 0.9)),
        "hills": ((far, 0, 0), lambda y, x: y > 44, create_albedo(1, size, 0.6, (0.3, 0.4, 0.3))),
        "road": (road, lambda y, x: y > horizon, create_uniform_albedo(0.3, 0.3, 0.3)),
        "markings": (road, create_marking_mask, create_uniform_albedo(0.8, 0.8, 0.7)),
        "house": (
            get_upright_plane(76),
            lambda y, x: (x < 44) & (y > 12) & (y < 76),
            create_albedo(2, size),
        ),
        "van": (
            get_upright_plane(92),
            lambda y, x: (x > 104) & (x < 146) & (y > 30) & (y < 92),
            create_uniform_albedo(0.7, 0.2, 0.2),
        ),
        "railing": (
            get_upright_plane(104),
            lambda y, x: (x < 50) & (x % 12 < 2) & (y > 50) & (y < 104),
            create_uniform_albedo(0.05, 0.05, 0.1),
        ),
    }
    y, x = torch.meshgrid(*[torch.arange(n) + 0.5 for n in size], indexing="ij")
    surface_index = torch.zeros(size, dtype=torch.long)
    for index, (_, create_mask, _) in enumerate(surfaces.values()):
        surface_index[create_mask(y, x)] = index
    views, disparity = render_planes(surfaces.values(), size, noise_std=noise_std)
    return views, disparity, {name: surface_index == index for index, name in enumerate(surfaces)}

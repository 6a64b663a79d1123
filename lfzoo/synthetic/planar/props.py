"""Street furniture as panels: railings, poles, figures, trees and footbridges."""

import numpy as np
import torch

from lfzoo import classes as c
from lfzoo.synthetic.planar.camera import UP, Panel, Vector
from lfzoo.synthetic.planar.materials import Sketch, TextureFactory


def build_railing(
    materials: TextureFactory, start: Vector, direction: Vector, label: int = c.FENCE
) -> list[Panel]:
    """Return bars, rails, lattice, mesh or glass between posts, from `start` along `direction`."""
    rng = materials.rng
    colour = materials.sample_metal_colour()
    width = rng.uniform(1, 2.2)
    height = rng.uniform(0.95, 1.5)
    sketch = Sketch(width, height, 320)
    bar = rng.uniform(0.018, 0.05)
    style = rng.choice(["bars", "rails", "lattice", "mesh", "glass"], p=[0.45, 0.15, 0.1, 0.1, 0.2])
    top = height - 0.06
    if style in ("glass", "mesh"):
        tint = materials.sample_colour([150, 190, 185], [190, 205, 210], [90, 125, 130])
        alpha = int(rng.uniform(50, 150)) if style == "glass" else 32
        sketch.draw_box(0, 0.1, width, top - 0.1, (*tint, alpha))
    if style == "bars":
        for x in np.linspace(0, width, int(width / rng.uniform(0.09, 0.2))):
            sketch.draw_line([x, 0.12, x, top - 0.15], bar, colour)
    elif style in ("lattice", "mesh"):
        gap, thickness = (rng.uniform(0.25, 0.9), bar) if style == "lattice" else (0.08, 0.005)
        for x in np.arange(-height, width + height, gap):
            for lean in (-1, 1):
                sketch.draw_line([x, 0.12, x + lean * top, top], thickness, colour)
    rails = np.linspace(0.12, top - 0.15, rng.integers(3, 7) if style == "rails" else 2)
    for y in rails.tolist():
        sketch.draw_line([0, y, width, y], bar * 1.3, colour)
    sketch.draw_line(
        [0, top, width, top],
        rng.uniform(0.05, 0.11),
        materials.sample_colour(colour, materials.sample_metal_colour()),
    )
    post = rng.uniform(0.06, 0.18)
    for edge in (0, width):
        sketch.draw_line([edge, 0, edge, top], post, colour)
    repeat = (float(np.linalg.norm(direction)) / width, 1.0)
    alpha_threshold = 0.1 if style in ("glass", "mesh") else 0.45
    texture = materials.add_dirt(sketch, rng.uniform(0.03, 0.12))
    return [Panel(start, direction, UP * height, texture, label, repeat, alpha_threshold)]


def build_pole(materials: TextureFactory, position: Vector, right_axis: Vector) -> list[Panel]:
    """Return a bollard, sign post, lamp post or mast, in the plane of `right_axis`."""
    rng = materials.rng
    colour = materials.sample_metal_colour()
    height = float(rng.choice([0.9, 3.0, 6.0, 9.0]))
    width = rng.uniform(0.07, 0.2) if height < 4 else rng.uniform(0.14, 0.45)
    across = torch.linspace(-1, 1, 32)
    shade = 0.55 + 0.5 * (1 - (across - rng.uniform(-0.5, 0.5)).square() / 2).clamp(min=0) ** 2
    rgb = materials.create_uniform_texture(colour, rng.uniform(0.03, 0.12))[:, :, :32] * shade
    for _ in range(rng.integers(4)):  # clamps, stickers and warning bands
        row = rng.integers(40, 125)
        band = (
            torch.tensor(materials.sample_colour(colour, materials.sample_metal_colour()))[
                :, None, None
            ]
            / 255
        )
        rgb[:, row : row + rng.integers(1, 9)] = band * shade
    girth = torch.linspace(rng.uniform(0.5, 0.8), 0.8, 128)
    girth[128 - rng.integers(1, 20) :] = 1.01
    texture = torch.cat([rgb.clamp(0, 1), (across.abs() < girth[:, None])[None]])
    panels = [
        Panel(position - right_axis * width / 2, right_axis * width, UP * height, texture, c.POLE)
    ]
    if height > 4 and rng.random() < 0.6:
        arm = (right_axis * rng.choice([-1, 1]) + UP * rng.uniform(0, 0.3)) * rng.uniform(1, 3)
        panels.append(
            Panel(position + UP * (height - 0.2), arm, UP * 0.12, rgb.mT.clamp(0, 1), c.POLE)
        )
    if height > 1 and rng.random() < 0.5:
        towards_camera = np.cross(UP, right_axis) * 0.1
        panels += build_figure(
            materials, c.SIGN, position + UP * rng.uniform(1.7, 2.6) + towards_camera, right_axis
        )
    return panels


def build_figure(
    materials: TextureFactory, label: int, position: Vector, right_axis: Vector
) -> list[Panel]:
    """Return a billboard figure of class `label` at `position`."""
    texture, labels, height = materials.draw_figure(label)
    height *= materials.rng.uniform(0.9, 1.15)
    across = (
        right_axis * height * texture.shape[2] / texture.shape[1] * materials.rng.choice([-1, 1])
    )
    return [Panel(position - across / 2, across, UP * height, texture, labels)]


def build_tree(materials: TextureFactory, position: Vector, right_axis: Vector) -> list[Panel]:
    """Return a tree or a bush."""
    rng = materials.rng
    leaves = materials.create_surface(c.VEGETATION)
    size = rng.uniform(3, 7)
    trunk = rng.uniform(1.8, 3)
    if rng.random() < 0.3:
        size = rng.uniform(1, 2.5)
        trunk = -0.3
    ys, xs = (torch.linspace(-1, 1, side) for side in leaves.shape[1:])
    ragged = ys[:, None] ** 2 + xs**2 + 0.22 * materials.sample_noise(leaves.shape[1:], (7, 20, 60))
    crown = torch.cat([leaves, ragged < 0.62])
    panels = [
        Panel(
            position - right_axis * size / 2 + UP * (trunk - size / 6),
            right_axis * size,
            UP * size,
            crown,
            c.VEGETATION,
        )
    ]
    if trunk > 0:
        bark = materials.create_uniform_texture(materials.sample_colour([75, 60, 48]), 0.3)
        behind = position + np.cross(right_axis, UP) * 0.1
        panels.append(Panel(behind, right_axis * size / 16, UP * (trunk + 1), bark, c.VEGETATION))
    return panels


def build_footbridge(materials: TextureFactory, start: Vector, span_vector: Vector) -> list[Panel]:
    """Return a deck on piers from the ground point `start` along `span_vector`, with two stairs."""
    rng = materials.rng
    colour = materials.sample_colour(
        [215] * 3,
        [175, 172, 165],
        [140, 150, 160],
        [190, 195, 200],
        materials.sample_metal_colour(),
    )
    along = span_vector / np.linalg.norm(span_vector)
    deep = np.cross(along, UP) * rng.uniform(2.5, 4)
    rise = UP * rng.uniform(4, 5.2)
    girder = UP * rng.uniform(0.6, 1.4)

    def create_ribbed_texture(brightness: float, rib_count: int) -> torch.Tensor:
        texture = materials.create_uniform_texture(colour) * brightness
        texture[:, :, :: 128 // rib_count] *= 0.6
        texture[:, :10] *= 1.1
        texture[:, 10:16] *= 0.6
        texture[:, -8:] *= 0.75
        return texture.clamp(0, 1)

    side = create_ribbed_texture(1, int(rng.integers(1, 4)))
    floor = create_ribbed_texture(0.8, 2)
    repeat = (float(np.linalg.norm(span_vector)) / 4, 1.0)
    fence = build_railing(materials, start + rise + girder, span_vector, c.BRIDGE)[0]
    panels = [
        Panel(
            start + rise,
            span_vector,
            deep,
            create_ribbed_texture(rng.uniform(0.3, 0.6), 3),
            c.BRIDGE,
            repeat,
        ),
        Panel(start + rise + girder, span_vector, deep, floor, c.BRIDGE, repeat),
    ]

    def build_edges(corner: Vector, direction: Vector, width: Vector, depth: Vector) -> list[Panel]:
        """Return a girder with a railing, on both sides of a walkway."""
        bays = (float(np.linalg.norm(direction)) / 1.6, 1.0)
        return [
            panel
            for edge in (corner, corner + width)
            for panel in (
                Panel(edge - depth, direction, depth, side, c.BRIDGE, (bays[0] / 3, 1)),
                Panel(
                    edge, direction, fence.up, fence.texture, c.BRIDGE, bays, fence.alpha_threshold
                ),
            )
        ]

    panels += build_edges(start + rise + girder, span_vector, deep, girder)
    pier = along * rng.uniform(0.5, 1.1)
    for fraction in (0.03, 0.95, *([0.5] if rng.random() < 0.5 else [])):
        panels.append(
            Panel(
                start + span_vector * fraction + deep / 2,
                pier,
                rise,
                create_ribbed_texture(0.75, 1),
                c.BRIDGE,
            )
        )

    steps = materials.create_uniform_texture(
        materials.sample_colour(colour, [150] * 3, [150, 95, 80])
    )
    steps[:, 40:88] *= rng.uniform(0.45, 0.75)
    for end, outward in ((start, -along), (start + span_vector, along)):
        straight_on = rng.random() < 0.4
        width = deep if straight_on else -outward * 2.6
        distance = outward if straight_on else -deep / np.linalg.norm(deep)
        top = end + rise + girder
        descent = distance * rng.uniform(9, 12) - rise - girder
        panels.append(Panel(top, width, descent, steps, c.BRIDGE, (1, 32)))
        panels += build_edges(top, descent, width, UP * 0.5)
    return panels

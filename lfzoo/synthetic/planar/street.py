"""A procedural street of flat panels, seen from the pavement."""

import numpy as np
import torch

from lfzoo import classes as c
from lfzoo.synthetic.planar import props
from lfzoo.synthetic.planar.camera import UP, Panel, PlanarCamera
from lfzoo.synthetic.planar.materials import TextureFactory

_ACROSS = np.array([1.0, 0, 0])
_ALONG = np.array([0, 0, 1.0])
_START = -20
_LENGTH = 130


def _build_ground(
    materials: TextureFactory, kerb_distance: float, wall_distance: float
) -> list[Panel]:
    rng = materials.rng

    def build_strip(
        left_x: float, right_x: float, height: float, texture: torch.Tensor, label: int
    ) -> Panel:
        corner = np.array([left_x, height, _START])
        repeat = (abs(right_x - left_x) / 3, _LENGTH / 3)
        return Panel(corner, _ACROSS * (right_x - left_x), _ALONG * _LENGTH, texture, label, repeat)

    paving = materials.create_surface(c.SIDEWALK)
    line = materials.create_uniform_texture((225, 225, 215))
    stone = materials.create_uniform_texture(materials.sample_colour([175] * 3))
    panels = [
        build_strip(-kerb_distance, kerb_distance, 0, materials.create_surface(c.ROAD), c.ROAD)
    ]
    for side in (-1, 1):
        panels += [
            build_strip(side * (kerb_distance + 0.2), side * wall_distance, 0, paving, c.SIDEWALK),
            build_strip(side * kerb_distance, side * (kerb_distance + 0.2), 0, stone, c.SIDEWALK),
            build_strip(
                side * wall_distance,
                side * 90,
                0,
                materials.create_surface(c.VEGETATION),
                c.VEGETATION,
            ),
            build_strip(
                side * (kerb_distance - 0.4), side * (kerb_distance - 0.55), 0.01, line, c.ROAD
            ),
        ]
    for z in np.arange(2.0, 50, 6).tolist():
        panels.append(Panel([0, 0.01, z], _ACROSS * 0.15, _ALONG * 3, line, c.ROAD))
    if rng.random() < 0.3:
        z = rng.uniform(5, 20)
        for x in np.arange(-kerb_distance + 0.8, kerb_distance - 1, 1.0):
            panels.append(Panel([x, 0.012, z], _ACROSS * 0.5, _ALONG * 3, line, c.ROAD))
    return panels


def _build_buildings(materials: TextureFactory, wall_distance: float) -> list[Panel]:
    rng = materials.rng
    panels = []

    def build_facade(
        corner: list[float], width_vector: np.ndarray, height: float, brightness: float
    ) -> Panel:
        repeat = (float(np.linalg.norm(width_vector)) / 12, height / 12)
        texture = materials.create_surface(c.BUILDING) * brightness
        return Panel(corner, width_vector, UP * height, texture, c.BUILDING, repeat)

    for side in (-1, 1):
        z = -10.0
        brightness = rng.uniform(0.7, 1)
        while z < 85:
            length = rng.uniform(16, 35)
            height = rng.uniform(7, 24)
            x = side * (wall_distance + rng.choice([0, 0, 3, 8]))
            panels.append(build_facade([x, 0, z], _ALONG * length, height, brightness))
            panels.append(
                build_facade([x, 0, z], _ACROSS * side * 14, height, 1.7 - brightness - 0.05)
            )
            z += length + rng.choice([0, 0, 8])
    return [
        *panels,
        build_facade([-60, 0, _START + _LENGTH], _ACROSS * 120, rng.uniform(8, 24), 0.9),
    ]


def sample_widths(rng: np.random.Generator) -> tuple[float, float]:
    """Return the distances from the centre line to the kerbs and to the houses."""
    kerb_distance = rng.uniform(3.5, 7)
    return kerb_distance, kerb_distance + rng.uniform(2.5, 6)


def build_surroundings(
    materials: TextureFactory,
    camera: PlanarCamera,
    kerb_distance: float,
    wall_distance: float,
    min_distance: float = 4,
) -> list[Panel]:
    """Return sky, ground, houses, trees, railings, and figures beyond `min_distance` metres."""
    rng = materials.rng
    right = camera.right
    centre = camera.get_ground_point(0, 300)
    sky = Panel(
        centre - right * 300 - UP * 20,
        right * 600,
        UP * 320,
        materials.create_surface(c.SKY),
        c.SKY,
    )
    panels = [
        sky,
        *_build_ground(materials, kerb_distance, wall_distance),
        *_build_buildings(materials, wall_distance),
    ]

    for _ in range(rng.integers(14, 26)):
        position = camera.get_ground_point(
            rng.uniform(-0.55, 0.55), min_distance * np.exp(rng.uniform(0, 1.8)) * camera.focal**0.5
        )
        if abs(position[0]) < kerb_distance:
            if np.linalg.norm(position - camera.position) > 8 and rng.random() < 0.6:
                panels += props.build_figure(
                    materials, int(rng.choice([c.VEHICLE, c.VEHICLE, c.RIDER])), position, right
                )
        elif abs(position[0]) < wall_distance:
            label = int(rng.choice([c.POLE, c.POLE, c.PERSON, c.BIKE, c.OTHERS]))
            panels += (
                props.build_pole(materials, position, right)
                if label == c.POLE
                else props.build_figure(materials, label, position, right)
            )
    for side in (-1, 1):
        for z in rng.uniform(10, 70, rng.integers(1, 6)):
            panels += props.build_tree(
                materials, np.array([side * (wall_distance - 1), 0, z]), right
            )
        if rng.random() < 0.7:
            start = np.array([side * (kerb_distance + 0.25), 0, rng.uniform(1.5, 8)])
            panels += props.build_railing(materials, start, _ALONG * rng.uniform(10, 30))
    return panels


def add_footbridge(materials: TextureFactory, wall_distance: float, distance: float) -> list[Panel]:
    """Return a footbridge across the street, `distance` metres along it."""
    return props.build_footbridge(
        materials, np.array([-wall_distance + 0.5, 0, distance]), _ACROSS * (2 * wall_distance - 1)
    )


def build_street(materials: TextureFactory) -> tuple[list[Panel], PlanarCamera]:
    """Return a random street with a footbridge, and a wide-angle camera."""
    kerb_distance, wall_distance = sample_widths(materials.rng)
    camera = PlanarCamera(np.array([kerb_distance + 0.8, 1.7, 0]), -0.18, 0.03, 1.0)
    panels = build_surroundings(materials, camera, kerb_distance, wall_distance)
    return panels + add_footbridge(materials, wall_distance, materials.rng.uniform(30, 40)), camera

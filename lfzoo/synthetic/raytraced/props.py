"""Procedural street objects: poles, signs, plants and bicycles."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from lfzoo import classes as c
from lfzoo.synthetic.raytraced.geometry import (
    Array,
    Material,
    Mesh,
    X,
    Y,
    Z,
    normalise_vectors,
    stack_points,
)
from lfzoo.synthetic.raytraced.textures import MaterialFactory

SADDLE = np.array([0, 0.92, -0.24])
"""Where a rider sits on a `bicycle`."""


def _add_plate(
    mesh: Mesh, centre: ArrayLike, width: float, height: float, face_material: Material
) -> None:
    """Add a plate that faces +z, with a grey back of the same outline."""
    corner = np.asarray(centre) + X * width / 2 - Y * height / 2
    mesh.add_quad(corner, -X * width, Y * height, face_material)
    mesh.add_quad(
        corner - Z * 0.01,
        -X * width,
        Y * height,
        replace(face_material, colour=(0, 0, 0), gloss=0.3),
    )


def _build_mast(
    material_factory: MaterialFactory, height: float, radius: float
) -> tuple[Mesh, Material]:
    rng = material_factory.rng
    mesh = Mesh()
    paint = material_factory.create_paint(c.POLE)
    mesh.add_tube(0 * Y, Y * height, radius, paint, 10, rng.choice([1, 0.6]))
    if rng.random() < 0.5:
        foot = paint if rng.random() < 0.6 else material_factory.create_paint(c.POLE)
        mesh.add_tube(0 * Y, Y * rng.uniform(0.1, 0.25) * height, radius * 1.35, foot, 10)
    return mesh, paint


def build_street_lamp(material_factory: MaterialFactory) -> Mesh:
    """Return a mast with one or two arms, the first towards +z."""
    rng = material_factory.rng
    height = rng.uniform(4.5, 10)
    extent = rng.uniform(0.6, 2.4)
    rise = rng.uniform(0.1, 0.9)
    mesh, paint = _build_mast(material_factory, height, rng.uniform(0.06, 0.13))
    bend = np.linspace(0, np.pi / 2, 6)
    for side in (1, -1)[: rng.integers(1, 3)]:
        arm = stack_points(0, height + rise * np.sin(bend), side * extent * (1 - np.cos(bend)))
        mesh.add_polyline(arm, 0.04, paint)
        mesh.add_box(arm[-1] - [0.13, 0.08, 0.1 * side], [0.26, 0.13, 0.7 * side], paint)
    return mesh


def build_utility_pole(material_factory: MaterialFactory) -> Mesh:
    """Return a thick mast of concrete, wood or steel, with crossbars."""
    rng = material_factory.rng
    mesh = Mesh()
    face = material_factory.create_rough(
        c.POLE, [170, 168, 160], [110, 90, 70], [130, 135, 140], grain_strength=0.08
    )
    height = rng.uniform(7, 11)
    mesh.add_tube(0 * Y, Y * height, rng.uniform(0.12, 0.22), face, 12, 0.6)
    mesh.add_box(
        stack_points(-0.8, height - 0.4 - 0.7 * np.arange(rng.integers(1, 4)), 0.08),
        [1.6, 0.07, 0.07],
        face,
    )
    return mesh


def build_barrier(material_factory: MaterialFactory) -> Mesh:
    """Return a lane barrier of concrete or plastic."""
    rng = material_factory.rng
    mesh = Mesh()
    face = material_factory.create_rough(
        c.FENCE, [180, 178, 170], [205, 60, 45], [230, 190, 50], [225] * 3
    )
    length = rng.uniform(1.2, 2)
    height = rng.uniform(0.6, 1.1)
    for side in (-1, 1):
        mesh.add_block(
            [-length / 2, 0, side * 0.25],
            X * length,
            [0, height, -side * 0.17],
            -Z * side * 0.16,
            face,
        )
    return mesh


def build_sign_post(material_factory: MaterialFactory) -> Mesh:
    rng = material_factory.rng
    height = rng.uniform(2.3, 3.6)
    side = rng.uniform(0.55, 0.95)
    mesh, _ = _build_mast(material_factory, height, rng.uniform(0.03, 0.055))
    for y in (height - side * (0.4 + 1.05 * i) for i in range(rng.integers(1, 3))):
        if rng.random() < 0.75:
            _add_plate(mesh, [0, y, 0.08], side, side, material_factory.create_road_sign())
        else:
            _add_plate(
                mesh,
                [0, y, 0.08],
                1.8 * side,
                0.6 * side,
                material_factory.create_direction_sign(3),
            )
    return mesh


def build_gantry(material_factory: MaterialFactory) -> Mesh:
    """Return a mast whose arm, towards +x, carries direction signs or traffic lights."""
    rng = material_factory.rng
    height = rng.uniform(5, 6.5)
    extent = rng.uniform(3, 7)
    mesh, paint = _build_mast(material_factory, height + 0.4, rng.uniform(0.1, 0.17))
    mesh.add_tube(Y * height, [extent, height, 0], 0.08, paint, taper=0.6)
    if rng.random() < 0.55:
        wide = rng.uniform(2, 3.2)
        tall = rng.uniform(1.2, 2)
        _add_plate(
            mesh,
            [extent - wide / 2, height, 0.12],
            wide,
            tall,
            material_factory.create_direction_sign(wide / tall),
        )
        return mesh
    _add_plate(mesh, [extent * 0.4, height, 0.12], 0.8, 0.8, material_factory.create_road_sign())
    for centre in ([extent, height, 0.1], [0, 3, 0.18]):
        mesh.add_box(
            np.add(centre, [-0.19, -0.55, 0]), [0.38, 1.1, 0.2], Material(c.SIGN, (35, 35, 38))
        )
        lit = rng.integers(3)
        for i, colour in enumerate(([40, 255, 140], [255, 200, 40], [255, 50, 40])):
            lens = np.add(centre, [0, 0.34 * (i - 1), 0.2])
            glow = np.multiply(colour, 1.5 if i == lit else 0.25).tolist()
            mesh.add_tube(lens, lens + Z * 0.04, 0.12, Material(c.SIGN, glow), 10)
    return mesh


def build_bollard(material_factory: MaterialFactory) -> Mesh:
    rng = material_factory.rng
    height = rng.uniform(0.6, 1.1)
    radius = rng.uniform(0.04, 0.11)
    mesh = Mesh()
    mesh.add_tube(0 * Y, Y * height, radius, material_factory.create_paint(c.POLE), 10)
    bands = stack_points(0, height * np.array([0.55, 0.8]), 0)
    stripe = material_factory.create_paint(c.POLE, [235] * 3, [230, 190, 40], [200, 45, 40])
    mesh.add_tube(bands, bands + Y * 0.09, radius * 1.03, stripe, 10)
    return mesh


def build_billboard(material_factory: MaterialFactory) -> Mesh:
    """Return a light box on the ground, or a large board on legs."""
    rng = material_factory.rng
    mesh = Mesh()
    frame = material_factory.create_paint(c.OTHERS)
    width, height, low = rng.uniform([0.7, 1.2, 0.1], [1.5, 2, 0.5])
    if rng.random() < 0.45:
        width, height, low = rng.uniform([2, 1.3, 0.7], [4.5, 2.6, 2.5])
    mesh.add_box([-width / 2 - 0.07, low - 0.07, -0.07], [width + 0.14, height + 0.14, 0.14], frame)
    poster = material_factory.create_poster(width / height)
    for side in (-1, 1):
        mesh.add_quad([side * width / 2, low, side * 0.075], -X * side * width, Y * height, poster)
        mesh.add_box([side * width * 0.4 - 0.05, 0, -0.05], [0.1, low, 0.1], frame)
    return mesh


def build_bin(material_factory: MaterialFactory) -> Mesh:
    rng = material_factory.rng
    mesh = Mesh()
    dark = Material(c.OTHERS, (30, 30, 32))
    paint = material_factory.create_paint(c.OTHERS)
    lid = material_factory.create_paint(c.OTHERS)
    width, height, depth = rng.uniform([0.4, 0.7, 0.35], [1.1, 1.4, 0.55])
    if rng.random() < 0.35:
        mesh.add_tube(0 * Y, Y * height * 0.75, depth / 2, paint, 14, 1.15)
        mesh.add_tube(Y * height * 0.75, Y * height * 0.85, depth * 0.62, lid, 14, 0.7)
        return mesh
    mesh.add_box([-width / 2, 0.06, -depth / 2], [width, height, depth], paint)
    mesh.add_box(
        [-width / 2 - 0.03, height + 0.06, -depth / 2 - 0.03],
        [width + 0.06, 0.06, depth + 0.06],
        lid,
    )
    mesh.add_box([-width * 0.45, 0, -depth * 0.45], [width * 0.9, 0.06, depth * 0.9], dark)
    slots = stack_points(np.array([-0.42, 0.06]) * width, height * 0.78, -depth / 2 - 0.005)
    mesh.add_box(slots, [width * 0.36, height * 0.16, depth + 0.01], dark)
    return mesh


def _add_foliage(
    mesh: Mesh,
    material_factory: MaterialFactory,
    centre: Array,
    radii: Array,
    leaf_size: float,
    leaf_count: int,
) -> Array:
    """Fill an ellipsoid with clumps of leaves, and return the clumps' centres."""
    rng = material_factory.rng
    clumps = normalise_vectors(rng.normal(size=(36, 3))) * rng.uniform(0.35, 0.85, (36, 1))
    owner = rng.integers(len(clumps), size=leaf_count)
    positions = clumps[owner] + normalise_vectors(rng.normal(size=(leaf_count, 3))) * rng.uniform(
        0.05, 0.32, (leaf_count, 1)
    )
    along = normalise_vectors(rng.normal(size=(leaf_count, 3)) * [1, 0.7, 1])
    across = normalise_vectors(np.cross(along, rng.normal(size=(leaf_count, 3)) + Y)) * rng.uniform(
        0.4, 0.7
    )
    shade = 0.5 + 0.5 * np.linalg.norm(positions, axis=1) + 0.12 * positions[:, 1]
    shade *= rng.normal(1, 0.08, leaf_count) * rng.normal(1, 0.07, len(clumps))[owner]
    sides = (along + across) * leaf_size / 2, (along - across) * leaf_size / 2
    mesh.add_quad(centre + positions * radii, *sides, material_factory.create_leaves(), shade)
    return centre + clumps * radii


def build_tree(material_factory: MaterialFactory) -> Mesh:
    rng = material_factory.rng
    mesh = Mesh()
    bark = material_factory.create_rough(
        c.VEGETATION, [85, 70, 55], [110, 100, 85], [60, 52, 45], grain_strength=0.25
    )
    fork = rng.uniform(2, 3.2)
    spread = rng.uniform(1.5, 3.2)
    radius = rng.uniform(0.08, 0.2)
    radii = np.array([1, rng.uniform(0.75, 1.4), 1]) * spread
    top = np.array([rng.normal(0, 0.1), fork, rng.normal(0, 0.1)])
    bare = rng.random() < 0.15
    leaf_count = int(rng.uniform(50, 1500) if bare else rng.uniform(4000, 12000))
    leaf_size = spread * (0.06 if bare else rng.uniform(0.08, 0.125))
    clumps = _add_foliage(mesh, material_factory, top + Y * radii[1], radii, leaf_size, leaf_count)
    mesh.add_tube(0 * Y, top, radius, bark, taper=0.75)
    knees = (top + clumps[:14]) / 2 + rng.normal(0, 0.2, (14, 3))
    mesh.add_tube(top - Y * 0.1, knees, radius * 0.4, bark, 5, 0.6)
    mesh.add_tube(knees, clumps[:14], radius * 0.24, bark, 5, 0.3)
    if bare:
        forks = (knees + (clumps[:14] - knees) * rng.random((20, 14, 1))).reshape(-1, 3)
        mesh.add_tube(
            forks, forks + rng.normal(0, 0.25, forks.shape) * spread + Y / 2, 0.013, bark, 3, 0.4
        )
    if rng.random() < 0.2:  # whitewash
        mesh.add_tube(
            0 * Y,
            top * 0.4,
            radius * 1.03,
            material_factory.create_rough(c.VEGETATION, [215] * 3),
            taper=0.9,
        )
    return mesh


def build_bush(material_factory: MaterialFactory) -> Mesh:
    rng = material_factory.rng
    mesh = Mesh()
    radii = rng.uniform([0.6, 0.45, 0.6], [1, 0.9, 1])
    _add_foliage(mesh, material_factory, Y * radii[1] * 0.7, radii, rng.uniform(0.1, 0.16), 3500)
    return mesh


def _add_rim(
    mesh: Mesh,
    width: float,
    length: float,
    height: float,
    material_factory: MaterialFactory,
    wall_material: Material,
) -> None:
    """Add four low walls around earth."""
    mesh.add_box(
        stack_points([-width / 2, width / 2 - 0.1], 0, -length / 2),
        [0.1, height, length],
        wall_material,
    )
    mesh.add_box(
        stack_points(0.1 - width / 2, 0, [-length / 2, length / 2 - 0.1]),
        [width - 0.2, height, 0.1],
        wall_material,
    )
    earth = material_factory.create_earth(c.OTHERS)
    mesh.add_quad(
        [-width * 0.49, height * 0.7, -length * 0.49], X * width * 0.98, Z * length * 0.98, earth
    )


def build_tree_pit(material_factory: MaterialFactory) -> Mesh:
    mesh = Mesh()
    side = material_factory.rng.uniform(1, 1.6)
    _add_rim(
        mesh,
        side,
        side,
        material_factory.rng.choice([0.03, 0.08, 0.15, 0.4]),
        material_factory,
        material_factory.create_rough(c.OTHERS),
    )
    return mesh


def build_planter(material_factory: MaterialFactory) -> Mesh:
    """Return a trough of class `others`, with plants of class `vegetation`."""
    rng = material_factory.rng
    mesh = Mesh()
    width, length, height = rng.uniform([0.5, 0.6, 0.35], [0.9, 2, 0.7])
    _add_rim(
        mesh, width, length, height, material_factory, material_factory.create_masonry(c.OTHERS)
    )
    radii = np.array([width * 0.65, rng.uniform(0.25, 0.6), length * 0.6])
    _add_foliage(
        mesh, material_factory, Y * (height + radii[1] * 0.6), radii, rng.uniform(0.07, 0.12), 2500
    )
    return mesh


def build_bicycle(material_factory: MaterialFactory) -> Mesh:
    rng = material_factory.rng
    mesh = Mesh()
    colours = ([235, 190, 30], [40, 140, 220], [200, 45, 40], [35] * 3, [200] * 3, [60, 170, 140])
    paint = material_factory.create_paint(c.BIKE, *colours)
    black = Material(c.BIKE, (32, 32, 34))
    steel = Material(c.BIKE, (175, 175, 180), gloss=0.1)
    radius = rng.uniform(0.29, 0.35)
    tyre = rng.uniform(0.016, 0.03)
    pipe = rng.uniform(0.016, 0.028)
    rear, front, crank = stack_points(0, [radius, radius, 0.28], [-0.53, 0.55, -0.08])
    head = np.array([0, 0.85, 0.38])
    seat = SADDLE - [0, 0.16, -0.04]
    angles = np.linspace(0, 2 * np.pi, 29)
    circle = stack_points(0, np.sin(angles), np.cos(angles))
    mudguards = rng.random() < 0.6
    moulded = rng.random() < 0.2
    for hub in (rear, front):
        mesh.add_polyline(hub + circle * (radius - tyre), tyre, black)
        mesh.add_polyline(
            hub + circle * (radius - 2.2 * tyre), 0.012, steel if rng.random() < 0.6 else paint
        )
        spokes = hub + circle[:: 6 if moulded else 1] * (radius - 2 * tyre)
        mesh.add_tube(hub, spokes, 0.013 if moulded else 0.0016, black if moulded else steel, 4)
        mesh.add_tube(hub - X * 0.05, hub + X * 0.05, 0.035, steel)
        if mudguards:
            mesh.add_polyline(hub + circle[2:15] * (radius + 0.02), 0.02, paint, 4)
    mesh.add_tube(
        [crank, crank, head - Y * 0.1], [seat, head - Y * 0.08, head + Y * 0.04], pipe, paint
    )
    if rng.random() < 0.6:
        mesh.add_tube(seat, head, pipe, paint)
    for side in (-X, X):
        mesh.add_tube(
            [rear + side * 0.05] * 2 + [front + side * 0.05], [seat, crank, head], 0.012, paint
        )
        pedal = crank + side * 0.09 + side[0] * circle[3] * 0.17
        mesh.add_polyline([crank + side * 0.06, pedal, pedal + side * 0.1], 0.013, black)
    bars = head + Y * rng.uniform(0.12, 0.26) - Z * 0.04
    mesh.add_tube([seat, head], [SADDLE, bars], 0.014, steel)
    sweep = rng.uniform(0, 0.15)
    mesh.add_polyline(
        bars + stack_points([-0.29, -0.15, 0.15, 0.29], 0, [-sweep, 0, 0, -sweep]), 0.014, black
    )
    mesh.add_tube(SADDLE - Z * 0.12, SADDLE + Z * 0.15, 0.065, black, 6, 0.35)
    mesh.add_tube(crank + X * 0.04, crank + X * 0.05, 0.095, black, 12)
    mesh.add_tube(crank + X * 0.045 + Y * 0.08, rear + X * 0.045 + Y * 0.03, 0.014, black, 4)
    if rng.random() < 0.4:  # a basket
        rim = head + stack_points(
            [-0.17, 0.17, 0.17, -0.17, -0.17], 0, [0.08, 0.08, 0.36, 0.36, 0.08]
        )
        for drop in np.linspace(-0.08, 0.12, 5):
            mesh.add_polyline(rim + Y * drop, 0.007, black, 4)
        mesh.add_tube(rim - Y * 0.08, rim + Y * 0.12, 0.008, black, 4)
    if rng.random() < 0.4:  # a carrier
        mesh.add_box(np.add(rear, [-0.07, radius + 0.06, -0.2]), [0.14, 0.02, 0.42], steel)
        mesh.add_tube(rear, rear + Y * (radius + 0.06) - Z * 0.15, 0.008, steel, 4)
    return mesh

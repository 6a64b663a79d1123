"""Structures along the x axis: railings, walls, houses and footbridges."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from lfzoo import classes as c
from lfzoo.synthetic.raytraced.geometry import (
    Material,
    Mesh,
    X,
    Y,
    Z,
    normalise_vectors,
    stack_points,
)
from lfzoo.synthetic.raytraced.textures import MaterialFactory

RailingBuilder = Callable[[Mesh, ArrayLike, ArrayLike], None]
"""Adds a railing of one design to a mesh, from a start to an end that may lie higher."""

_RAILINGS = {"bars": 0.46, "rails": 0.17, "crosses": 0.1, "mesh": 0.08, "glass": 0.1, "panel": 0.09}


def sample_railing_builder(
    material_factory: MaterialFactory, max_height: float = 1.3, label: int = c.FENCE
) -> RailingBuilder:
    """Sample a design of bars, rails, crosses, mesh, glass or panels between posts."""
    rng = material_factory.rng
    style = rng.choice(list(_RAILINGS), p=list(_RAILINGS.values()))
    paint = material_factory.create_paint(label)
    posts = paint if rng.random() < 0.7 else material_factory.create_paint(label)
    height = rng.uniform(0.85, max_height)
    bay = rng.uniform(1.2, 3)
    low = rng.uniform(0.08, 0.25)
    bar = rng.uniform(0.009, 0.028)
    gap = rng.uniform(0.11, 0.26)
    post = rng.uniform(0.025, 0.07)
    top = height - rng.choice([0, 0.15, 0.22])
    sides = int(rng.choice([4, 8]))
    levels = np.linspace(low, top, rng.integers(3, 6) if style == "rails" else 2)
    filling = paint
    if style == "mesh":
        filling = material_factory.create_wire_mesh(label)
    elif style == "glass":
        tint = material_factory.sample_colour([150, 195, 190], [190, 205, 215], [95, 130, 140])
        filling = Material(label, tint, opacity=rng.uniform(0.25, 0.6))
    elif style == "panel":
        filling = material_factory.create_paint(label)

    def add_railing(mesh: Mesh, start: ArrayLike, end: ArrayLike) -> None:
        first = np.asarray(start)
        last = np.asarray(end)
        length = float(np.linalg.norm(last - first))
        feet = np.linspace(first, last, max(1, round(length / bay)) + 1)
        mesh.add_tube(feet, feet + Y * (height + 0.04), post, posts, sides)
        mesh.add_tube(first + Y * height, last + Y * height, max(bar, post * 0.7), paint, sides)
        mesh.add_tube(
            first + Y * levels[:, None], last + Y * levels[:, None], bar * 1.3, paint, sides
        )
        if style == "bars":
            bars = np.linspace(first, last, int(length / gap) + 2)
            mesh.add_tube(bars + Y * low, bars + Y * top, bar, paint, min(sides, 6))
        elif style == "crosses":
            knots = np.linspace(first, last, 2 * len(feet) - 1)
            for a, b in ((low, top), (top, low)):
                mesh.add_tube(knots[:-1] + Y * a, knots[1:] + Y * b, bar, paint, sides)
        elif style != "rails":
            run = feet[1] - feet[0]
            mesh.add_quad(feet[:-1] + run * 0.04 + Y * low, run * 0.92, Y * (top - low), filling)

    return add_railing


def build_wall(material_factory: MaterialFactory, length: float) -> Mesh:
    """Return a free-standing wall or a hoarding, with piers or with a railing on it."""
    rng = material_factory.rng
    mesh = Mesh()
    face = material_factory.sample_variant(3, material_factory.create_masonry, c.FENCE)
    railed = rng.random() < 0.35
    height = rng.uniform(0.4, 1) if railed else rng.uniform(1.1, 2.8)
    trim = (
        material_factory.sample_variant(2, material_factory.create_rough, c.FENCE)
        if rng.random() < 0.6
        else face
    )
    mesh.add_box([0, 0, -0.12], [length, height, 0.24], face)
    mesh.add_box([0, height, -0.17], [length, 0.08, 0.34], trim)
    if height > 1.8 and rng.random() < 0.3:  # a poster on a wall is a billboard
        wide = min(length - 1, rng.uniform(1.5, 4))
        corner = [rng.uniform(wide + 0.5, length), 0.5, 0.21]
        mesh.add_quad(
            corner,
            -X * wide,
            Y * (height - 0.7),
            material_factory.create_poster(wide / (height - 0.7)),
        )
    if railed:
        sample_railing_builder(material_factory, 1.7)(mesh, Y * height, [length, height, 0])
    if rng.random() < 0.6:
        piers = np.linspace(0, length, int(length / rng.uniform(2.5, 5)) + 2)
        mesh.add_box(
            stack_points(piers - 0.2, 0, -0.2), [0.4, height + 0.25 + 1.2 * railed, 0.4], trim
        )
    return mesh


def build_house(
    material_factory: MaterialFactory, width: float, depth: float, height: float, is_distant: bool
) -> Mesh:
    """Return a house that extends from its front at z = 0 to z = -depth."""
    rng = material_factory.rng
    mesh = Mesh()
    photo = material_factory.sample_variant(5, material_factory.create_facade, is_distant)
    face = photo or material_factory.sample_variant(6, material_factory.create_masonry, c.BUILDING)
    trim = material_factory.create_paint(
        c.BUILDING, [215, 210, 200], [150] * 3, [90] * 3, [180, 160, 135]
    )
    mesh.add_box([0, 0, -depth], [width, height, depth], face)
    mesh.add_box(
        [-0.25, height, -depth - 0.25], [width + 0.5, rng.uniform(0.2, 0.7), depth + 0.5], trim
    )
    mesh.add_box([-0.05, 0, -depth - 0.05], [width + 0.1, rng.uniform(0.3, 0.8), depth + 0.1], trim)
    if photo:
        return mesh

    storey = rng.uniform(2.9, 3.8)
    bay = rng.uniform(2, 4)
    glazed = rng.random() < 0.18
    fraction, tall = (
        (0.97, storey - 0.3) if glazed else (rng.uniform(0.4, 0.8), rng.uniform(1.3, 2))
    )
    floors = np.arange(storey + 0.5, height - storey + 0.3, storey)
    sills = np.array([0.9, *(floors + (0.1 if glazed else 0.7))])
    windows = [material_factory.sample_variant(8, material_factory.create_window) for _ in range(2)]
    shops = rng.random() < 0.55
    bands, piers, balconies = rng.random(3) < [0.45, 0.3, 0.25]
    fronts = [(0 * X, X, Z, width), (-Z * depth, Z, -X, depth), (X * width, -Z, X, depth)]
    for corner, along, out, length in fronts:
        if rng.random() < (0.06 if out is Z else 0.3):
            continue  # a blank wall
        frame = np.array([along, Y, out])
        step = length / max(1, round(length / bay))
        lefts = np.arange(0, length - 0.1, step) + step * (1 - fraction) / 2
        lows = corner + stack_points(lefts[:, None], sills[int(shops) :], 0.02) @ frame
        is_first_style = rng.random(len(lows)) < 0.8
        for window, selection in zip(windows, (is_first_style, ~is_first_style), strict=True):
            shade = rng.uniform(0.75, 1.15, selection.sum())
            mesh.add_quad(lows[selection], along * step * fraction, Y * tall, window, shade)
        if not glazed:
            ledges = np.concatenate([lows - Y * 0.1, lows + Y * tall]) - along * 0.08
            mesh.add_block(ledges, along * (step * fraction + 0.16), Y * 0.1, out * 0.14, trim)
        if shops:
            doors = corner + stack_points(lefts - step * (0.88 - fraction) / 2, 0.3, 0.07) @ frame
            mesh.add_quad(doors, along * step * 0.88, Y * (storey - 0.8), windows[1])
        if bands:
            mesh.add_block(
                corner + Y * (floors[:, None] - 0.2), along * length, Y / 4, out / 6, trim
            )
        if piers:
            feet = corner + along * (np.arange(0, length + 0.1, step)[:, None] - 0.15)
            mesh.add_block(feet, along * 0.3, Y * height, out * 0.22, trim)
    if balconies and not glazed:
        design = sample_railing_builder(material_factory, 1.1, c.BUILDING)
        lefts = np.arange(1, width - 4, 2 * bay)
        for low in stack_points(lefts[:3, None], floors[:4], 0):
            mesh.add_box(low - Y * 0.15, [3, 0.15, 1.1], trim)
            design(mesh, low + Z, low + Z + X * 3)
    if shops:
        for left in np.arange(0.5, width - 5, rng.uniform(6, 12))[:3]:
            size = np.array([rng.uniform(3, 5), rng.uniform(0.7, 1.1), 0.25])
            board = material_factory.sample_variant(
                5, material_factory.create_poster, 4.5, c.BUILDING
            )
            mesh.add_box([left, storey - 0.4, 0], size, trim)
            mesh.add_quad([left + size[0], storey - 0.4, 0.26], -X * size[0], Y * size[1], board)
            if rng.random() < 0.3:
                awning = material_factory.create_paint(
                    c.BUILDING, [150, 45, 40], [40, 90, 70], [200] * 3
                )
                mesh.add_block([left, storey - 0.5, 0], X * size[0], Y / 9, [0, -0.5, 1.3], awning)
    return mesh


def build_footbridge(
    material_factory: MaterialFactory,
    span: float,
    width: float,
    height: float,
    stair_directions: Sequence[ArrayLike],
) -> Mesh:
    """Return a deck on pillars, at `height`, from x = 0 to `span` and z = 0 to `width`.

    `stair_directions` has the direction, +z or -z, in which the stairs of each end go down.
    """
    rng = material_factory.rng
    mesh = Mesh()
    greys = ([215] * 3, [175, 172, 165], [140, 150, 160], [190, 195, 200], [110, 140, 165])
    body = (
        material_factory.create_rough(c.BRIDGE, *greys)
        if rng.random() < 0.6
        else material_factory.create_paint(c.BRIDGE)
    )
    if rng.random() < 0.15:
        body = material_factory.create_tiles(c.BRIDGE, rng.uniform(0.5, 1.2), *greys)
    pillar = body if rng.random() < 0.6 else material_factory.create_rough(c.BRIDGE, *greys)
    floor = material_factory.create_paving(c.BRIDGE)
    design = sample_railing_builder(material_factory, 1.4)
    girder = rng.uniform(0.5, 1.2)
    flight = rng.uniform(1.8, 2.4)
    mesh.add_box([0, height - 0.2, -0.15], [span, 0.195, width + 0.3], body)
    mesh.add_quad(Y * height, X * span, Z * width, floor)
    if rng.random() < 0.5:
        mesh.add_box([0, height - girder, width * 0.12], [span, girder - 0.2, width * 0.76], body)
    else:  # beams and ribs, which show from below
        beams = stack_points(0, height - girder, [-0.05, width / 2 - 0.1, width - 0.15])
        mesh.add_box(beams, [span, girder - 0.2, 0.2], body)
        ribs = stack_points(np.arange(0, span, rng.uniform(1.2, 3)), height - girder * 0.9, -0.11)
        mesh.add_box(ribs, [0.1, girder * 0.9 - 0.2, width + 0.22], body)

    radius = rng.uniform(0.25, 0.7)
    sides = int(rng.choice([4, 14, 14]))
    rows = [width / 2] if rng.random() < 0.6 else [radius, width - radius]
    columns = np.array([flight / 2, span - flight / 2, *[span / 2] * (rng.random() < 0.5)])
    feet = stack_points(columns[:, None], 0, rows)
    mesh.add_tube(feet, feet + Y * (height - girder), radius / len(rows) ** 0.5, pillar, sides)
    mesh.add_box(
        stack_points(columns - radius, height - girder - 0.4, 0.1),
        [2 * radius, 0.4, width - 0.2],
        body,
    )

    count = round(height / 0.16)
    tread = rng.uniform(0.28, 0.36)
    open_risers = rng.random() < 0.3
    edges = {z: [0.0, span] for z in (0.0, width)}
    for end, (left, direction) in enumerate(zip((0, span - flight), stair_directions, strict=True)):
        down = normalise_vectors(direction)
        top = np.array([left, height, width * (down[2] > 0)])
        edges[top[2]][end] = left + flight * (1 - end)
        drop = down * tread * count - Y * height
        steps = top + np.linspace(0, 1, count + 1)[:-1, None] * drop - Y * height / count
        mesh.add_block(steps, X * flight, Y * -(0.05 if open_risers else 0.16), down * tread, floor)
        if not open_risers:
            mesh.add_block(top - Y * 0.55, X * flight, Y * 0.2, drop, body)
        for side in (top - X * 0.06, top + X * (flight + 0.06)):
            mesh.add_block(side - X * 0.06 - Y * 0.6, X * 0.12, Y * 0.62, drop, body)
            design(mesh, side, side + drop)
        prop = top + drop * 0.5 + X * flight / 2 - Y * 0.4
        mesh.add_tube(prop * (1 - Y), prop, radius * 0.6, pillar, sides)
        design(mesh, [span * end, height, 0], [span * end, height, width])
    for z, (start, stop) in edges.items():
        design(mesh, [start, height, z], [stop, height, z])

    if rng.random() < 0.2:  # a roof
        posts = stack_points(np.linspace(0, span, int(span / 4))[:, None], height, [0, width])
        mesh.add_tube(posts, posts + Y * 2.7, 0.06, body)
        mesh.add_box([0, height + 2.7, -0.3], [span, 0.15, width + 0.6], body)
    for _ in range(rng.choice([0, 0, 1, 2])):
        wide = rng.uniform(2, 5)
        tall = rng.uniform(0.9, 1.4)
        board = (
            material_factory.create_poster(wide / tall)
            if rng.random() < 0.5
            else material_factory.create_direction_sign(wide / tall)
        )
        low = [rng.uniform(flight + 1, span - flight - wide), height - 0.7, -rng.uniform(0.2, 0.4)]
        mesh.add_quad(low, X * wide, Y * tall, replace(board, gloss=0))
    return mesh

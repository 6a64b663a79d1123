"""A random street's plan, camera, ground and buildings."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from lfzoo import classes as c
from lfzoo.synthetic.raytraced import props, structures
from lfzoo.synthetic.raytraced.camera import CameraArray
from lfzoo.synthetic.raytraced.geometry import Array, Mesh, X, Y, Z, stack_points
from lfzoo.synthetic.raytraced.textures import MaterialFactory
from lfzoo.synthetic.raytraced.world import StreetBuilder

KERB_HEIGHT = 0.14
SIDES = (-1, 1)
_STREET_START = -45.0


@dataclass(frozen=True)
class StreetPlan:
    """A straight road along z, whose centre line is x = 0. The camera is near z = 0."""

    kerb: float
    """The distance from the centre line to each kerb."""
    frontage: dict[int, float]
    """For each side, the distance from the centre line to the back of the pavement."""
    blocks: list[tuple[float, float]]
    """Where the pavements begin and end. A side street lies between two blocks."""
    bridge: tuple[float, float, float] | None
    """A footbridge's near edge, width and height."""

    def get_zone(self, position: Array) -> str:
        """Return `road`, `pavement`, or `plot` for the land behind the pavement."""
        x, _, z = position
        if abs(x) < self.kerb or not any(start < z < end for start, end in self.blocks):
            return "road"
        return "pavement" if abs(x) < self.frontage[1 if x > 0 else -1] else "plot"


def sample_plan(rng: np.random.Generator) -> StreetPlan:
    kerb = rng.uniform(3, 9)
    end = rng.uniform(60, 170)
    frontage = {side_sign: kerb + rng.uniform(3.2, 9) for side_sign in SIDES}
    blocks = [(_STREET_START, end)]
    bridge = None
    if rng.random() < 0.5:
        near = rng.uniform(7, 30) if rng.random() < 0.85 else rng.uniform(-1, 5)
        bridge = (near, rng.uniform(2.5, 5.5), rng.uniform(4.4, 5.8))
    if rng.random() < 0.4:
        corner = bridge[0] + 18 if bridge else rng.uniform(6, 35)
        blocks = [(_STREET_START, corner), (corner + rng.uniform(6, 9), end)]
    return StreetPlan(kerb, frontage, blocks, bridge)


def sample_camera(rng: np.random.Generator, street_plan: StreetPlan) -> CameraArray:
    """Return a camera 1.5 to 6 m above the road or a pavement, or on the footbridge."""
    side_sign = int(rng.choice(SIDES))
    focal = math.exp(rng.uniform(-0.25, 0.65))
    height = rng.uniform(1.5, 2.1) if rng.random() < 0.6 else rng.uniform(2.1, 6)
    x = side_sign * rng.uniform(
        street_plan.kerb - 2.5, min(street_plan.kerb + 4, street_plan.frontage[side_sign] - 1.2)
    )
    yaw = rng.normal(-0.05 * side_sign, 0.33)
    z = 0.0
    if rng.random() < 0.15:
        x = rng.uniform(-street_plan.kerb, street_plan.kerb)
    elif rng.random() < 0.2:  # facing a pavement, from the road or across it
        x = side_sign * (street_plan.kerb - rng.uniform(0, 5))
        yaw = side_sign * rng.uniform(0.6, 1.4)
    pitch = (rng.normal(0.0, 0.07) - 0.055 * (height - 1.5)) / focal
    if (
        street_plan.bridge and street_plan.bridge[0] < 5
    ):  # under it or on it, clear of pillars and stairs
        x = rng.uniform(0.3, 0.9) * street_plan.kerb * side_sign
        height = min(height, 3)
        if rng.random() < 0.6:
            z = street_plan.bridge[0] + 0.7
            height = street_plan.bridge[2] + 1.6
            yaw = -side_sign * rng.uniform(0.2, 1.3)
            pitch = rng.uniform(-0.35, -0.1)
    elif street_plan.bridge and rng.random() < 0.45:  # towards a pillar and its stairs
        yaw = math.atan2(
            rng.choice([side_sign, side_sign, -side_sign]) * street_plan.kerb * 1.1 - x,
            street_plan.bridge[0] + 2,
        )
        pitch = math.atan2(2.4 - height, street_plan.bridge[0] + 4) + rng.normal(0, 0.04)
    return CameraArray(np.array([x, height, z]), yaw, pitch, rng.normal(0, 0.015), focal)


def build_ground(street_builder: StreetBuilder, street_plan: StreetPlan) -> None:
    """Add the road with its markings, the kerbs and the pavements."""
    rng = street_builder.rng
    material_factory = street_builder.material_factory
    mesh = Mesh()
    asphalt = material_factory.create_asphalt()
    paving = material_factory.create_paving()
    stone = material_factory.create_tiles(
        c.SIDEWALK, 0.5, [175] * 3, [150, 148, 142], [200, 195, 185], [120] * 3
    )
    band = material_factory.create_tiles(c.SIDEWALK, 0.3, [205, 175, 80], [110] * 3, [165, 110, 95])
    mesh.add_quad([-600, 0, -600], X * 1200, Z * 1200, asphalt)
    for side_sign in SIDES:
        paving = paving if rng.random() < 0.6 else material_factory.create_paving()
        width = street_plan.frontage[side_sign] - street_plan.kerb
        banded = rng.random() < 0.45
        for start, end in street_plan.blocks:
            corner = np.array([side_sign * street_plan.kerb, 0, start])
            length = end - start
            mesh.add_box(
                corner - Z * 0.02, [side_sign * 0.2, KERB_HEIGHT + 0.01, length + 0.04], stone
            )
            mesh.add_box(
                corner + X * side_sign * 0.2,
                [side_sign * (width - 0.2), KERB_HEIGHT, length],
                paving,
            )
            if banded:
                low = corner + X * side_sign * width * 0.55 + Y * (KERB_HEIGHT + 0.004)
                mesh.add_quad(low, X * side_sign * 0.5, Z * length, band)

    white = replace(
        material_factory.create_rough(c.ROAD, [225, 225, 218]), dirt=rng.uniform(0.02, 0.12)
    )
    centre = material_factory.create_rough(c.ROAD, [225, 185, 60]) if rng.random() < 0.4 else white
    lanes = max(1, round(street_plan.kerb / 3.4))
    end = street_plan.blocks[-1][1]
    if rng.random() < 0.85:
        dashes = np.arange(_STREET_START, end, rng.uniform(5, 9))
        lines = np.linspace(-street_plan.kerb, street_plan.kerb, 2 * lanes + 1)[1:-1]
        mesh.add_quad(stack_points(lines[:, None] - 0.07, 0.004, dashes), X * 0.14, Z * 2.8, white)
        for lefts, paint in (
            ([-0.25, 0.13], centre),
            ([0.4 - street_plan.kerb, street_plan.kerb - 0.5], white),
        ):
            if rng.random() < 0.55:
                mesh.add_quad(
                    stack_points(lefts, 0.006, _STREET_START),
                    X * 0.12,
                    Z * (end - _STREET_START),
                    paint,
                )
    if rng.random() < 0.35:
        stripes = stack_points(
            np.arange(0.7 - street_plan.kerb, street_plan.kerb - 1, 1), 0.008, rng.uniform(3, 25)
        )
        mesh.add_quad(stripes, X * 0.5, Z * rng.uniform(3, 5), white)
    if rng.random() < 0.2:  # a cycle lane
        lane = material_factory.create_rough(c.ROAD, [150, 85, 75], [80, 125, 100], [85, 105, 135])
        corners = stack_points([-street_plan.kerb, street_plan.kerb - 1.8], 0.003, _STREET_START)
        mesh.add_quad(corners, X * 1.8, Z * (end - _STREET_START), lane)
    count = rng.choice([0, 0, 3, 6])
    repairs = stack_points(
        rng.uniform(-street_plan.kerb, street_plan.kerb - 2, count), 0.002, 2 + 6 * np.arange(count)
    )
    sides = rng.uniform(0.6, 2, (count, 1)) * X, rng.uniform(1, 5, (count, 1)) * Z
    mesh.add_quad(repairs, *sides, asphalt, rng.uniform(0.75, 1.2, count))
    iron = material_factory.create_tiles(c.ROAD, 0.06, [70] * 3, [95, 85, 78])
    covers = stack_points(
        rng.uniform(-1, 1, 5) * (street_plan.kerb - 0.6), 0, rng.uniform(2, 40, 5)
    )
    mesh.add_tube(covers, covers + Y * 0.011, 0.36, iron, 16)
    street_builder.add_instance(mesh, np.zeros(3))


def sample_tree(street_builder: StreetBuilder) -> tuple[Mesh, float]:
    """Return a tree, and the scale that gives it a street tree's height."""
    mesh = (
        street_builder.sample_model("tree")
        if street_builder.rng.random() < 0.45
        else street_builder.sample_design(props.build_tree, 2)
    )
    return mesh, street_builder.rng.uniform(5.5, 9.5) / mesh.size[1]


def sample_bush(street_builder: StreetBuilder) -> Mesh:
    return (
        street_builder.sample_model("bush")
        if street_builder.rng.random() < 0.4
        else street_builder.sample_design(props.build_bush, 2)
    )


def add_railing(
    street_builder: StreetBuilder, start: Array, end: Array, max_height: float = 1.3
) -> None:
    """Add a railing along the ground, unless that is occupied."""
    if not street_builder.reserve_ground(start, end, 0.15):
        return
    if street_builder.rng.random() < 0.7:
        mesh = Mesh()
        structures.sample_railing_builder(street_builder.material_factory, max_height)(
            mesh, start, end
        )
        street_builder.add_instance(mesh, np.zeros(3))
        return
    mesh = street_builder.sample_model("railing")
    run = end - start
    length = float(np.linalg.norm(run))
    paint = street_builder.recolour_materials(mesh)
    count = math.ceil(length / (mesh.size[0] / mesh.size[1] * 1.15))
    for fraction in (np.arange(count) + 0.5) / count:
        yaw = math.atan2(-run[2], run[0])
        street_builder.add_instance(
            mesh, start + run * fraction, yaw, length / count / mesh.size[0], materials=paint
        )


def _build_plot(
    street_builder: StreetBuilder, street_plan: StreetPlan, side_sign: int, start: float, end: float
) -> None:
    """Add a house on the pavement, or one behind a wall, a garden or a forecourt."""
    rng = street_builder.rng
    material_factory = street_builder.material_factory
    length = end - start
    use = rng.choice(["house", "walled", "garden", "forecourt"], p=[0.38, 0.34, 0.18, 0.1])
    front = side_sign * street_plan.frontage[side_sign]
    yard = rng.uniform(0, 1) if use == "house" else rng.uniform(4, 22)
    ground = Mesh()
    cover = material_factory.sample_variant(
        2,
        material_factory.create_grass
        if use in ("walled", "garden")
        else material_factory.create_paving,
    )
    ground.add_box([front, 0, start], [side_sign * 70, KERB_HEIGHT, length], cover)
    street_builder.add_instance(ground, np.zeros(3))
    # Facing the road, a mesh's x axis runs along z on the right, and against it on the left.
    yaw = -side_sign * math.pi / 2
    first = start if side_sign > 0 else end
    if use == "house" or rng.random() < 0.8:
        height = rng.uniform(4.5, 15) if rng.random() < 0.65 else rng.uniform(15, 40)
        width = length - rng.choice([0.6, 0.6, 4])
        house = structures.build_house(
            material_factory, width, rng.uniform(9, 18), height, start > 25
        )
        street_builder.add_instance(house, [front + side_sign * yard, KERB_HEIGHT, first], yaw)
    edge = stack_points(front + side_sign * 0.3, KERB_HEIGHT, [start + 0.5, end - 0.5])
    if use == "walled":
        street_builder.add_instance(
            structures.build_wall(material_factory, length), [edge[0, 0], KERB_HEIGHT, first], yaw
        )
    elif use == "garden" and rng.random() < 0.5:
        add_railing(street_builder, edge[0], edge[1], 2.2)
    if use in ("walled", "garden"):
        tree, scale = sample_tree(street_builder)
        for _ in range(rng.integers(1, 6)):
            foot = [
                front + side_sign * rng.uniform(1.5, yard - 1.5),
                KERB_HEIGHT,
                rng.uniform(start, end),
            ]
            street_builder.try_add_instance(
                tree, foot, rng.uniform(0, 7), scale * rng.uniform(0.8, 1.3), 0.8
            )
    if use == "garden":
        bush = sample_bush(street_builder)
        for z in np.arange(start + 1, end - 1, rng.choice([1.1, 1.1, 3.5])):
            street_builder.add_instance(
                bush, [front + side_sign * 1.3, KERB_HEIGHT, z], rng.integers(4) * math.pi / 2
            )


def add_buildings(street_builder: StreetBuilder, street_plan: StreetPlan) -> None:
    """Add the plots on both sides, the far end of the street, a skyline and the footbridge."""
    rng = street_builder.rng
    material_factory = street_builder.material_factory
    for side_sign in SIDES:
        for start, end in street_plan.blocks:
            cuts = np.linspace(start, end, max(1, round((end - start) / rng.uniform(18, 32))) + 1)
            for near, far in pairwise(cuts.tolist()):
                if street_builder.is_visible(
                    [side_sign * (street_plan.frontage[side_sign] + 8), 0, (near + far) / 2], 28
                ):
                    _build_plot(street_builder, street_plan, side_sign, near, far)
    end = street_plan.blocks[-1][1]
    is_distant = [
        structures.build_house(material_factory, 26, 16, rng.uniform(8, 45), True) for _ in range(3)
    ]
    for x in np.arange(-50.0, 80, 28).tolist():
        street_builder.add_instance(
            is_distant[rng.integers(3)], [x, 0, end + rng.uniform(12, 40)], math.pi
        )
    for side_sign in SIDES:
        for z in np.arange(_STREET_START, end + 40, 27).tolist():
            foot = [side_sign * (street_plan.frontage[side_sign] + rng.uniform(45, 70)), 0, z]
            street_builder.add_instance(is_distant[rng.integers(3)], foot, -side_sign * math.pi / 2)
    if street_plan.bridge:
        near, width, height = street_plan.bridge
        left, right = (
            side_sign * (street_plan.kerb + rng.uniform(2.8, 3.1)) for side_sign in SIDES
        )
        # Stairs never come down where the camera stands.
        stairs = [Z if rng.random() < 0.5 or near < 15 else -Z for _ in SIDES]
        street_builder.add_instance(
            structures.build_footbridge(material_factory, right - left, width, height, stairs),
            [left, 0, near],
        )
        for x, down in zip((left + 1.1, right - 1.1), stairs, strict=True):
            top = np.array([x, 0, near + width / 2])
            street_builder.reserve_ground(
                top, top + down * (width / 2 + 2.1 * height), 1.3, force=True
            )
        street_builder.reserve_ground([0, 0, near], [0, 0, near + width], 0.6, force=True)


def build_empty_street(
    material_factory: MaterialFactory, split: str
) -> tuple[StreetBuilder, StreetPlan]:
    """Return a street with its ground and buildings, without traffic or furniture."""
    street_plan = sample_plan(material_factory.rng)
    street_builder = StreetBuilder(
        material_factory, split, sample_camera(material_factory.rng, street_plan)
    )
    build_ground(street_builder, street_plan)
    add_buildings(street_builder, street_plan)
    return street_builder, street_plan

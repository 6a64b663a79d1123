"""Street furniture, traffic and people: in rows along the street, and before the camera."""

import math

import numpy as np

from lfzoo import classes as c
from lfzoo.synthetic.raytraced import props
from lfzoo.synthetic.raytraced.geometry import Array, Mesh, X, Y, Z, create_yaw_rotation
from lfzoo.synthetic.raytraced.layout import (
    KERB_HEIGHT,
    SIDES,
    StreetPlan,
    add_railing,
    sample_bush,
    sample_tree,
)
from lfzoo.synthetic.raytraced.structures import build_wall
from lfzoo.synthetic.raytraced.world import StreetBuilder

_ON_PAVEMENT = {"people": 2.6, "bikes": 2.2, "rider": 0.7, "sign": 0.7, "billboard": 1.3,
                "bin": 1.0, "planter": 1.0, "bench": 0.7, "clutter": 1.2,
                "railing": 0.7, "bollards": 0.6, "wall": 0.35, "tree": 0.5,
                "mast": 0.4}  # fmt: skip
_ON_ROAD = {"vehicle": 3.0, "rider": 2.2, "people": 0.45, "clutter": 0.2, "barriers": 0.15}
_SEAT = np.array([0, 0.47, 0.2])
"""Where a seated figure sits: above its feet, and before its back."""


def _sample_heading(street_builder: StreetBuilder, position: Array) -> float:
    """Return a yaw along the street, for right-hand traffic."""
    return math.pi * (position[0] < 0) + street_builder.rng.normal(0, 0.05)


def _sample_bike(street_builder: StreetBuilder) -> tuple[Mesh, float]:
    """Return a bicycle or a motorbike, and the scale of an adult's."""
    random_value = street_builder.rng.random()
    if random_value < 0.55:
        return street_builder.sample_design(props.build_bicycle, 5), 1.0
    mesh = street_builder.sample_model("bicycle" if random_value < 0.8 else "motorbike")
    return mesh, max(1.0, 1.7 / mesh.size[2])


def _add_seated_figure(
    street_builder: StreetBuilder,
    seat_position: Array,
    yaw: float,
    label: int,
    lean_angle: float = 0.0,
) -> None:
    figure = street_builder.sample_model("seated")
    cos, sin = math.cos(lean_angle), math.sin(lean_angle)
    tilt = np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
    scale = 1.34 / figure.size[1]
    hips = _SEAT - Z * figure.size[2] * scale / 2
    street_builder.add_instance(
        figure,
        seat_position - create_yaw_rotation(yaw) @ tilt @ hips,
        yaw,
        scale,
        materials=street_builder.recolour_materials(figure, label),
        tilt=tilt,
    )


def _add_rider(street_builder: StreetBuilder, position: Array) -> None:
    bike, scale = _sample_bike(street_builder)
    yaw = (
        _sample_heading(street_builder, position)
        if street_builder.rng.random() < 0.6
        else street_builder.rng.uniform(0, 7)
    )
    if street_builder.try_add_instance(bike, position, yaw, scale):
        # The saddle is the highest point a little behind the middle.
        corners = bike.triangles.corners.reshape(-1, 3) * scale
        under = corners[abs(corners[:, 2] - props.SADDLE[2]) < 0.12]
        saddle = np.array([0, under[:, 1].max() - 0.04, props.SADDLE[2]])
        _add_seated_figure(
            street_builder,
            position + create_yaw_rotation(yaw) @ saddle,
            yaw,
            c.RIDER,
            street_builder.rng.uniform(0.2, 0.45),
        )


def _add_tree(
    street_builder: StreetBuilder,
    street_plan: StreetPlan,
    position: Array,
    tree: Mesh,
    scale: float,
) -> None:
    """Add a tree in its pit, unless its crown would intersect the footbridge or the camera."""
    eye = street_builder.rig.position
    under_bridge = (
        street_plan.bridge and -3 < position[2] - street_plan.bridge[0] < street_plan.bridge[1] + 3
    )
    in_the_lens = np.linalg.norm(position - eye * (1 - Y)) < 1.8 * eye[1]
    if not (under_bridge or in_the_lens) and street_builder.try_add_instance(
        street_builder.sample_design(props.build_tree_pit, 1), position
    ):
        street_builder.add_instance(
            tree,
            position,
            street_builder.rng.uniform(0, 7),
            scale * street_builder.rng.uniform(0.85, 1.1),
        )


def _sample_row(
    street_builder: StreetBuilder,
    street_plan: StreetPlan,
    position: Array,
    step: Array,
    min_count: int,
    max_count: int,
) -> list[Array]:
    """Return equally spaced positions from `position` that lie in the same zone."""
    positions = (
        position + np.arange(street_builder.rng.integers(min_count, max_count + 1))[:, None] * step
    )
    return [
        slot for slot in positions if street_plan.get_zone(slot) == street_plan.get_zone(position)
    ]


def _add_object(
    street_builder: StreetBuilder, street_plan: StreetPlan, object_type: str, position: Array
) -> None:
    rng = street_builder.rng
    right_angle_yaw = rng.integers(4) * math.pi / 2
    random_yaw = rng.uniform(0, 2 * math.pi)
    if object_type == "people":
        for _ in range(rng.choice([1, 1, 2, 3])):
            figure = street_builder.sample_model("standing")
            adjacent = position + rng.normal(0, 0.45, 3) * (1 - Y)
            yaw = random_yaw + rng.normal(0, 0.5)
            street_builder.try_add_instance(
                figure, adjacent, yaw, rng.uniform(1.55, 1.88) / figure.size[1]
            )
    elif object_type == "bikes":
        slant = math.pi / 2 + rng.normal(0, 0.4)
        for slot in _sample_row(
            street_builder, street_plan, position, Z * rng.uniform(0.65, 1.1), 1, 7
        ):
            bike, scale = _sample_bike(street_builder)
            street_builder.try_add_instance(bike, slot, slant + rng.normal(0, 0.1), scale)
    elif object_type == "rider":
        _add_rider(street_builder, position)
    elif object_type == "vehicle":
        vehicle = street_builder.sample_model("lorry" if rng.random() < 0.15 else "car")
        lane = [
            np.clip(position[0], 1.5 - street_plan.kerb, street_plan.kerb - 1.5),
            0,
            position[2],
        ]
        if abs(position[0]) > street_plan.kerb:  # in the side street
            street_builder.try_add_instance(vehicle, position, math.pi / 2 * rng.choice(SIDES))
        elif np.linalg.norm(lane - street_builder.rig.position) > 3 + vehicle.size[2] / 2:
            street_builder.try_add_instance(
                vehicle, lane, _sample_heading(street_builder, position)
            )
    elif object_type == "sign":
        street_builder.try_add_instance(
            props.build_sign_post(street_builder.material_factory),
            position,
            math.pi + rng.normal(0, 0.7),
            radius=0.2,
        )
    elif object_type == "railing":
        run = create_yaw_rotation(right_angle_yaw + rng.normal(0, 0.15)) @ X * rng.uniform(1, 3)
        if len({street_plan.get_zone(position + step * run) for step in (-1, 0, 1)}) == 1:
            add_railing(street_builder, position - run, position + run)
    elif object_type == "wall":
        run = create_yaw_rotation(right_angle_yaw) @ X * rng.uniform(2.5, 6)
        if street_plan.get_zone(position + run) != "road" and street_builder.reserve_ground(
            position, position + run, 0.3
        ):
            street_builder.add_instance(
                build_wall(street_builder.material_factory, float(np.linalg.norm(run))),
                position,
                right_angle_yaw,
            )
    elif object_type == "tree":
        _add_tree(street_builder, street_plan, position, *sample_tree(street_builder))
    elif object_type == "mast":
        street_builder.try_add_instance(
            street_builder.sample_design(props.build_utility_pole, 1),
            position,
            random_yaw,
            radius=0.25,
        )
    elif object_type == "barriers":
        block = street_builder.sample_design(props.build_barrier, 1)
        for slot in _sample_row(
            street_builder,
            street_plan,
            position,
            create_yaw_rotation(right_angle_yaw) @ X * 2.1,
            1,
            4,
        ):
            street_builder.try_add_instance(block, slot, right_angle_yaw)
    elif object_type == "bollards":
        for slot in _sample_row(
            street_builder,
            street_plan,
            position,
            create_yaw_rotation(right_angle_yaw) @ X * 1.4,
            2,
            6,
        ):
            street_builder.try_add_instance(
                street_builder.sample_design(props.build_bollard, 1), slot
            )
    elif object_type == "bench":
        if (
            street_builder.try_add_instance(
                street_builder.sample_model("bench"), position, right_angle_yaw
            )
            and rng.random() < 0.4
        ):
            _add_seated_figure(street_builder, position + Y * 0.45, right_angle_yaw, c.PERSON)
    elif object_type == "clutter":
        street_builder.try_add_instance(
            street_builder.sample_model("clutter"), position, random_yaw
        )
    else:
        create_item = {
            "billboard": props.build_billboard,
            "bin": props.build_bin,
            "planter": props.build_planter,
        }
        street_builder.try_add_instance(
            street_builder.sample_design(create_item[object_type], 2), position, right_angle_yaw
        )


def _add_kerb_objects(
    street_builder: StreetBuilder, street_plan: StreetPlan, side_sign: int
) -> None:
    """Add rows of lamps, trees, railings, hedges and parked cars."""
    rng = street_builder.rng
    towards_road = -side_sign * math.pi / 2

    def list_row_positions(inset: float, step: float, end: float = 90) -> list[Array]:
        first = np.array(
            [
                side_sign * (street_plan.kerb + inset),
                KERB_HEIGHT * (inset > 0),
                rng.uniform(-step, 0) - 8,
            ]
        )
        positions = first + np.arange(0, end, step)[:, None] * Z
        return [p for p in positions if street_plan.get_zone(p + X * side_sign * 2) == "pavement"]

    if rng.random() < 0.55:
        start = np.array([side_sign * (street_plan.kerb + 0.12), KERB_HEIGHT, rng.uniform(1.5, 9)])
        end = start + Z * min(rng.uniform(8, 45), street_plan.blocks[0][1] - start[2])
        if end[2] > start[2] + 2:
            add_railing(street_builder, start, end)
    if rng.random() < 0.85:
        lamp = street_builder.sample_design(props.build_street_lamp, 1)
        scale = 1.0
        if rng.random() < 0.3:
            lamp = street_builder.sample_model("lamp")
            scale = rng.uniform(1.2, 1.7)
        for slot in list_row_positions(0.6, rng.uniform(11, 24)):
            street_builder.try_add_instance(lamp, slot, towards_road, scale, 0.2)
    if rng.random() < 0.35:
        foot = [side_sign * (street_plan.kerb + 0.6), KERB_HEIGHT, rng.uniform(10, 40)]
        street_builder.try_add_instance(
            props.build_gantry(street_builder.material_factory),
            foot,
            math.pi * (side_sign > 0),
            radius=0.25,
        )
    if rng.random() < 0.65:
        tree, scale = sample_tree(street_builder)
        for slot in list_row_positions(1.3, rng.uniform(6, 13)):
            _add_tree(street_builder, street_plan, slot, tree, scale)
    if rng.random() < 0.18:
        bush = sample_bush(street_builder)
        for slot in list_row_positions(1.1, 1.2, rng.uniform(15, 45)):
            street_builder.try_add_instance(
                bush, slot, rng.integers(2) * math.pi, 0.9 / bush.size[1], 0.5
            )
    if rng.random() < 0.4:
        for slot in list_row_positions(-1.2, rng.uniform(5.5, 9), 60):
            if rng.random() < 0.7 and np.linalg.norm(slot - street_builder.rig.position) > 4.5:
                street_builder.try_add_instance(
                    street_builder.sample_model("car"), slot, _sample_heading(street_builder, slot)
                )


def _add_foreground(
    street_builder: StreetBuilder, street_plan: StreetPlan, min_distance: float
) -> None:
    """Often add a railing or bikes near the camera, whose gaps show the background."""
    rng = street_builder.rng
    position = street_builder.sample_visible_position(min_distance * 1.05, min_distance * 1.6)
    if street_plan.get_zone(position) == "plot":
        return
    position += Y * KERB_HEIGHT * (street_plan.get_zone(position) == "pavement")
    yaw = street_builder.rig.yaw + rng.normal(0, 0.5)
    random_value = rng.random()
    if random_value < 0.22:
        run = create_yaw_rotation(yaw) @ X * rng.uniform(1.5, 4)
        add_railing(street_builder, position - run, position + run, 1.6)
    elif random_value < 0.5:
        for slot in _sample_row(
            street_builder, street_plan, position, create_yaw_rotation(yaw) @ [0.45, 0, 0.7], 1, 4
        ):
            bike, scale = _sample_bike(street_builder)
            street_builder.try_add_instance(
                bike, slot, yaw + math.pi / 2 * rng.choice(SIDES), scale
            )
    elif random_value < 0.6:
        _add_rider(street_builder, position)


def populate_street(street_builder: StreetBuilder, street_plan: StreetPlan) -> None:
    """Add objects to an empty street, most densely in the field of view."""
    rng = street_builder.rng
    rig = street_builder.rig
    # Nearer than this, the ground is below the image.
    min_distance = max(
        2.6, 0.7 * rig.position[1] / math.tan(max(0.15, 0.36 / rig.focal - rig.pitch))
    )
    _add_foreground(street_builder, street_plan, min_distance)
    if street_plan.kerb > 5 and rng.random() < 0.35:
        add_railing(street_builder, Z * rng.uniform(2, 8), Z * rng.uniform(20, 60))
    for side_sign in SIDES:
        _add_kerb_objects(street_builder, street_plan, side_sign)
    for attempt in range(int(6 * 10 ** rng.random())):
        position = street_builder.sample_visible_position(
            min_distance, min_distance * 2.5 if attempt < 6 else min_distance + 50
        )
        zone = street_plan.get_zone(position)
        if zone != "plot":
            frequencies = _ON_ROAD if zone == "road" else _ON_PAVEMENT
            object_type = rng.choice(
                list(frequencies),
                p=np.divide(list(frequencies.values()), sum(frequencies.values())),
            )
            if zone == "pavement" or object_type == "vehicle" or rng.random() < 0.6:
                _add_object(
                    street_builder,
                    street_plan,
                    str(object_type),
                    position + Y * KERB_HEIGHT * (zone == "pavement"),
                )
    if street_plan.bridge:
        edge, width, height = street_plan.bridge
        for x in rng.uniform(-street_plan.kerb, street_plan.kerb, rng.integers(4)):
            if abs(x - rig.position[0]) > 2.5:
                foot = [x, height, edge + width * rng.uniform(0.25, 0.75)]
                street_builder.add_instance(
                    street_builder.sample_model("standing"), foot, rng.choice(SIDES) * math.pi / 2
                )

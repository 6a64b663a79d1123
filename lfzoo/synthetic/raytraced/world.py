"""The mesh instances of one street, and the ground that they occupy."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from lfzoo import classes as c
from lfzoo.synthetic.raytraced.camera import CameraArray
from lfzoo.synthetic.raytraced.furniture import MODEL_CATEGORIES, load_model
from lfzoo.synthetic.raytraced.geometry import (
    Array,
    Material,
    Mesh,
    MeshInstance,
    create_yaw_rotation,
)
from lfzoo.synthetic.raytraced.textures import MaterialFactory

MeshBuilder = Callable[[MaterialFactory], Mesh]

_BODYWORK = re.compile(r"(?i)firstcolor|carpaint|^paint_(?!black)|^car$|exterior|chapa|^yellow$")
_CLOTHES = re.compile(r"(?i)shirt|pants|suit|skirt|upper|lower")
_CAR_PAINTS = ([230] * 3, [230] * 3, [35] * 3, [35] * 3, [165, 168, 172], [95, 98, 102],
               [160, 35, 35], [40, 65, 130], [215, 175, 50], [60, 100, 85])  # fmt: skip


class StreetBuilder:
    """Collects mesh instances. Those outside the view of `rig` can be skipped."""

    def __init__(self, material_factory: MaterialFactory, split: str, rig: CameraArray) -> None:
        self.material_factory = material_factory
        self.rng = material_factory.rng
        self.split = split
        self.rig = rig
        self.instances: list[MeshInstance] = []
        self.models: set[str] = set()
        """The names of the catalogue's models that were sampled."""
        self._occupied_discs = np.array([[*rig.position[::2], 1.3]])  # discs: x, z and radius

    def sample_model(self, category_name: str) -> Mesh:
        """Return a catalogue model of `category_name` that this split may show."""
        name = str(self.rng.choice(MODEL_CATEGORIES[category_name].list_names(self.split)))
        self.models.add(name)
        return load_model(name, MODEL_CATEGORIES[category_name].label)

    def sample_design(self, create_item: MeshBuilder, variant_count: int = 3) -> Mesh:
        """Return one of a street's few variants of the mesh that `create_item` builds."""
        return self.material_factory.sample_variant(
            variant_count, create_item, self.material_factory
        )

    def is_visible(self, position: ArrayLike, margin: float) -> bool:
        """Return whether an object within `margin` metres of `position` can be in the image."""
        across, _, ahead = (np.asarray(position) - self.rig.position) @ create_yaw_rotation(
            self.rig.yaw
        )
        return bool(abs(across) < (ahead + 2) * 0.55 / self.rig.focal + 1.3 * margin)

    def sample_visible_position(self, min_distance: float, max_distance: float) -> Array:
        """Return a visible ground point between two distances."""
        rig = self.rig
        away = math.exp(self.rng.uniform(math.log(min_distance), math.log(max_distance)))
        across = away * self.rng.uniform(-0.52, 0.52) / rig.focal
        return rig.position * [1, 0, 1] + create_yaw_rotation(rig.yaw) @ [across, 0, away]

    def reserve_ground(
        self, start: ArrayLike, end: ArrayLike, radius: float, force: bool = False
    ) -> bool:
        """Reserve the ground within `radius` of a segment. Return False if it is occupied."""
        first = np.asarray(start)[::2]
        last = np.asarray(end)[::2]
        centres = np.linspace(first, last, int(np.linalg.norm(last - first) / radius) + 2)
        gaps = (
            np.linalg.norm(centres[:, None] - self._occupied_discs[:, :2], axis=2)
            - self._occupied_discs[:, 2]
        )
        if gaps.min() < radius and not force:
            return False
        self._occupied_discs = np.vstack(
            [self._occupied_discs, np.pad(centres, [(0, 0), (0, 1)], constant_values=radius)]
        )
        return True

    def recolour_materials(self, mesh: Mesh, label: int | None = None) -> list[Material]:
        """Return new colours for a catalogue model, and another class if `label` is set."""
        if not mesh.materials[0].name:
            return mesh.materials
        rng = self.rng
        material_factory = self.material_factory
        bodywork = material_factory.sample_colour(*_CAR_PAINTS)
        metal = material_factory.sample_metal_colour()
        is_recoloured = rng.random() < 0.7
        tint = np.exp(rng.normal(0, 0.05, 3) + rng.normal(0, 0.06))

        def recolour_material(material: Material) -> Material:
            colour = tuple(material.colour * tint)
            gloss = material.gloss
            if material.label == c.PERSON and _CLOTHES.search(material.name) and is_recoloured:
                cloth = material_factory.sample_colour(
                    material_factory.sample_colour(), [50, 55, 75], [215] * 3
                )
                material = replace(material, texture=None, dirt=0.1)
                colour = cloth
            elif material.label in (c.VEHICLE, c.BIKE) and _BODYWORK.search(material.name):
                colour = bodywork
                gloss = 0.05
            elif (
                material.label == c.BIKE and material.texture and is_recoloured
            ):  # its paint is in its texture
                colour = tuple(255 * min(1, value / 150) for value in bodywork)
            elif material.label in (c.FENCE, c.POLE) and is_recoloured:
                colour = metal
            return replace(material, colour=colour, gloss=gloss, label=label or material.label)

        return [recolour_material(material) for material in mesh.materials]

    def add_instance(
        self,
        mesh: Mesh,
        position: ArrayLike,
        yaw: float = 0.0,
        scale: float = 1.0,
        *,
        materials: list[Material] | None = None,
        tilt: Array | None = None,
    ) -> None:
        """Add `mesh` without a collision test, with `materials` or else new colours."""
        rotation = create_yaw_rotation(yaw) if tilt is None else create_yaw_rotation(yaw) @ tilt
        translation = np.asarray(position, float)
        self.instances.append(
            MeshInstance(
                mesh, translation, rotation, scale, materials or self.recolour_materials(mesh)
            )
        )

    def try_add_instance(
        self,
        mesh: Mesh,
        position: ArrayLike,
        yaw: float = 0.0,
        scale: float = 1.0,
        radius: float | None = None,
    ) -> bool:
        """Add `mesh` if it is visible and `radius`, or else its footprint, is unoccupied."""
        width, height, length = mesh.size * scale
        extent = np.zeros(3)
        if radius is None:
            radius = min(width, length) * 0.45 + 0.02
            extent = create_yaw_rotation(yaw) @ [
                max(0, width - length) / 2,
                0,
                max(0, length - width) / 2,
            ]
        fits = self.is_visible(position, max(width, length, height / 2)) and self.reserve_ground(
            np.subtract(position, extent), np.add(position, extent), radius
        )
        if fits:
            self.add_instance(mesh, position, yaw, scale)
        return fits

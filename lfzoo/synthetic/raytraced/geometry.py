"""Labelled, textured triangle meshes, and the shapes that they are built from.

Lengths are in metres: x to the right, y up, z ahead. An object stands on y = 0 and faces +z.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

Array = NDArray[np.floating]
X, Y, Z = np.eye(3)
_QUAD = [0, 1, 2, 0, 2, 3]
_UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
_MAX_TEXTURE_SIZE = 512


def normalise_vectors(vectors: ArrayLike) -> Array:
    """Scale vectors `[..., 3]` to unit length. A zero vector stays zero."""
    lengths: Array = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.divide(np.asarray(vectors), lengths.clip(min=1e-12))


def create_yaw_rotation(yaw: float) -> Array:
    """Return the rotation about the vertical axis from +z towards +x by `yaw` radians."""
    cos, sin = math.cos(yaw), math.sin(yaw)
    return np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])


def stack_points(x: ArrayLike, y: ArrayLike, z: ArrayLike) -> Array:
    """Broadcast the coordinates against each other, and return `[N, 3]`."""
    return np.stack(np.broadcast_arrays(x, y, z), axis=-1).reshape(-1, 3).astype(float)


def _broadcast_vectors(*vectors: ArrayLike) -> Sequence[Array]:
    return np.broadcast_arrays(*(np.asarray(v, dtype=float).reshape(-1, 3) for v in vectors))


class Texture:
    """A square, repeating image with its mipmaps."""

    def __init__(self, image: Image.Image) -> None:
        self.size = min(_MAX_TEXTURE_SIZE, 2 ** math.ceil(math.log2(max(image.size))))
        image = image.convert("RGBA").resize((self.size, self.size), Image.Resampling.BICUBIC)
        pixels = np.array(image)[::-1]
        clear = pixels[..., 3] < 128
        self.has_holes = bool(clear.any())
        if self.has_holes and not clear.all():  # or filtering would draw dark rims
            pixels[clear, :3] = pixels[~clear, :3].mean(0)
        levels = [Image.fromarray(pixels[..., :3]).convert("RGBA")]
        while levels[-1].width > 1:
            levels.append(levels[-1].reduce(2))
        flat = [np.asarray(level).reshape(-1, 4) for level in (pixels, *levels[1:])]
        self.texels = np.concatenate(flat).view("<u4")[:, 0]
        """Each is red, green, blue and alpha, from the lowest byte."""


@dataclass(frozen=True)
class Material:
    """A surface's appearance and class."""

    label: int
    colour: Sequence[float] = (255, 255, 255)
    """From 0 to 255. It multiplies the texture."""
    texture: Texture | None = None
    repeat_length: float | None = None
    """The side of one repeat of the texture. None stretches it over each face."""
    gloss: float = 0.0
    """The fraction of the sky that it mirrors, seen head-on."""
    dirt: float = 0.05
    """The strength of noise that does not repeat with the texture."""
    opacity: float = 1.0
    """Under 1 for a pane of glass, which keeps its label and disparity."""
    name: str = ""
    """Only the catalogue's models have one."""


@dataclass(frozen=True)
class Triangles:
    """T triangles as float32 arrays."""

    corners: Array
    """`[T, 3, 3]`."""
    faces: Array
    """`[T, 8]`: u and v at each corner, the index in the mesh's materials, and a shade."""
    directions: Array
    """`[T, 15]`: each corner's normal, or zero on a flat face, and the gradients of u and v."""


def _compute_uv_gradients(corners: Array, uv: Array) -> Array:
    """Return the spatial gradients `[T, 2, 3]` of u and v, which span the triangle's plane."""
    first, second = (corners[:, i] - corners[:, 0] for i in (1, 2))
    across = np.cross(first, second)
    across /= np.square(across).sum(1, keepdims=True).clip(min=1e-30)
    duals = np.stack([np.cross(second, across), np.cross(across, first)], axis=1)
    steps = (uv[:, 1:] - uv[:, :1]).transpose(0, 2, 1).copy()
    area = steps[:, 0, 0] * steps[:, 1, 1] - steps[:, 0, 1] * steps[:, 1, 0]
    steps[abs(area) <= 1e-3 * np.square(steps).sum((1, 2))] = np.eye(2) * 1e-3  # no texture
    return steps[:, :, :1] * duals[:, :1] + steps[:, :, 1:] * duals[:, 1:]


class Mesh:
    """A triangle mesh. Every method adds one shape, or N shapes for arguments `[N, 3]`."""

    def __init__(self) -> None:
        self.materials: list[Material] = []
        self._parts: list[tuple[ArrayLike, ...]] = []

    @functools.cached_property
    def triangles(self) -> Triangles:
        """All triangles. No shape can be added after this is read."""
        parts = self._parts
        self._parts = []
        corners, normals, uv, material, shade_factor = (
            np.concatenate(column, dtype=np.float32) for column in zip(*parts, strict=True)
        )
        directions = np.concatenate([normals, _compute_uv_gradients(corners, uv)], axis=1)
        faces = np.column_stack([uv.reshape(-1, 6), material, shade_factor])
        return Triangles(corners, faces, directions.reshape(-1, 15))

    @functools.cached_property
    def size(self) -> Array:
        """Width, height and length."""
        return np.array([np.ptp(self.triangles.corners[..., axis]) for axis in range(3)])

    def add_triangles(
        self,
        corners: Array,
        material: Material,
        uv: Array,
        normals: Array | None = None,
        shade_factor: ArrayLike = 1.0,
    ) -> None:
        """Add triangles `[T, 3, 3]` with texture coordinates `[T, 3, 2]`."""
        if material not in self.materials:
            self.materials.append(material)
        ones = np.ones(len(corners))
        normals = np.zeros_like(corners) if normals is None else normals
        self._parts.append(
            (
                corners,
                normals,
                uv,
                ones * self.materials.index(material),
                np.multiply(ones, shade_factor),
            )
        )

    def _add_quads(
        self,
        corners: Array,
        material: Material,
        uv: Array,
        normals: Array | None = None,
        shade_factor: ArrayLike = 1.0,
    ) -> None:
        def split_quads(values: Array) -> Array:
            return values[..., _QUAD, :].reshape(-1, 3, values.shape[-1])

        shades = np.broadcast_to(shade_factor, corners.shape[:-2]).repeat(2)
        smooth = None if normals is None else split_quads(normals)
        self.add_triangles(split_quads(corners), material, split_quads(uv), smooth, shades)

    def add_quad(
        self,
        origin: ArrayLike,
        right_edge: ArrayLike,
        up_edge: ArrayLike,
        material: Material,
        shade_factor: ArrayLike = 1.0,
    ) -> None:
        """Add a parallelogram, from the lower left corner of its texture."""
        start, *sides = _broadcast_vectors(origin, right_edge, up_edge)
        edges = np.stack(sides, axis=1)
        corners = start[:, None] + _UNIT_SQUARE @ edges
        uv = np.broadcast_to(_UNIT_SQUARE, (len(start), 4, 2)).astype(float)
        if material.repeat_length:
            uv = corners @ normalise_vectors(edges).transpose(0, 2, 1) / material.repeat_length
        self._add_quads(corners, material, uv, shade_factor=shade_factor)

    def add_block(
        self,
        origin: ArrayLike,
        right_edge: ArrayLike,
        up_edge: ArrayLike,
        depth_edge: ArrayLike,
        material: Material,
    ) -> None:
        """Add a parallelepiped, from one corner and its three edges."""
        o, a, u, d = _broadcast_vectors(origin, right_edge, up_edge, depth_edge)
        faces = [(o, a, u), (o + d, a, u), (o, d, u), (o + a, d, u), (o, a, d), (o + u, a, d)]
        starts, acrosses, ups = (np.concatenate(column) for column in zip(*faces, strict=True))
        self.add_quad(starts, acrosses, ups, material)

    def add_box(self, min_corner: ArrayLike, size: ArrayLike, material: Material) -> None:
        """Add an axis-aligned box, from its lowest corner."""
        start, extent = _broadcast_vectors(min_corner, size)
        self.add_block(start, extent * X, extent * Y, extent * Z, material)

    def add_tube(
        self,
        start: ArrayLike,
        end: ArrayLike,
        radius: float,
        material: Material,
        side_count: int = 8,
        taper: float = 1.0,
    ) -> None:
        """Add a prism with `side_count` sides. `taper` scales the radius at its end."""
        first, last = _broadcast_vectors(start, end)
        along = normalise_vectors(last - first)
        across = normalise_vectors(np.cross(along, np.where(abs(along[:, 1:2]) > 0.99, Z, Y)))
        angles = (
            (np.arange(side_count)[:, None] + _UNIT_SQUARE[:, 0] + 0.5) * 2 * np.pi / side_count
        )
        normals = np.cos(angles)[..., None] * across[:, None, None]
        normals += np.sin(angles)[..., None] * np.cross(along, across)[:, None, None]
        fraction = _UNIT_SQUARE[:, 1:]
        axis = first[:, None, None] + fraction * (last - first)[:, None, None]
        corners = axis + normals * radius * (1 + (taper - 1) * fraction)
        lengths = (axis * along[:, None, None]).sum(-1)
        uv = np.stack(np.broadcast_arrays(angles * radius, lengths), -1) / (
            material.repeat_length or 1
        )
        self._add_quads(corners, material, uv, normals if side_count > 4 else None)
        if radius > 0.03:  # the open ends of a thinner one never show
            caps = np.stack(
                [axis.repeat(side_count, 1)[:, :, [0, 2]], corners[:, :, [0, 2]]], axis=3
            )
            caps = np.concatenate([caps, corners[:, :, [1, 3], None]], axis=3).reshape(-1, 3, 3)
            self.add_triangles(caps, material, caps[..., ::2] / (material.repeat_length or 1))

    def add_polyline(
        self, vertices: ArrayLike, radius: float, material: Material, side_count: int = 6
    ) -> None:
        """Add tubes through `vertices`, `[N, 3]`."""
        (line,) = _broadcast_vectors(vertices)
        self.add_tube(line[:-1], line[1:], radius, material, side_count)


@dataclass(frozen=True)
class MeshInstance:
    """A transformed mesh, with materials that override its own."""

    mesh: Mesh
    position: Array
    rotation: Array
    scale: float
    materials: Sequence[Material]

"""Cast rays into mesh instances, and shade what they hit.

Mitsuba finds the hits, and the rest is one Dr.Jit kernel that reads tables. No value of a scene
enters that kernel as a constant, so it is compiled once. Nothing is sampled at random: light is
a function of the point that is seen, so all views agree, but for reflections.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image

from lfzoo import classes as c
from lfzoo.errors import LFZooImportError, require_extra
from lfzoo.synthetic.raytraced.camera import CameraArray, Daylight, Rays
from lfzoo.synthetic.raytraced.geometry import Array, Material, MeshInstance, Texture
from lfzoo.synthetic.raytraced.textures import sample_tiling_noise

with require_extra("rebuild"):
    import drjit as dr
    import mitsuba as mi

try:
    mi.set_variant("llvm_ad_rgb")
except ImportError as error:
    raise LFZooImportError(
        f"Mitsuba cannot use LLVM ({error}); on Debian or Ubuntu, run: apt install libllvm19"
    ) from error

Lanes = Any
"""A Dr.Jit array, with one lane per ray."""

_MAX_LAYER_COUNT = 48
_MAX_TAP_COUNT = 4
_NOISE_TEXTURE = Texture(
    Image.fromarray(
        (128 + 40 * sample_tiling_noise(np.random.default_rng(0), 256, 1.45))
        .clip(0, 255)
        .astype("u1")
    )
)
# The ground's light is stored by bearing and by the logarithm of the distance from the camera.
_MAP_SIZE = 192
_MAP_BEARING = 0.9
_MAP_NEAR = 1.0
_MAP_FAR = 120.0
_SKY_RAYS = 16
_ABOVE_KERB = 0.2


def create_disc_samples(sample_count: int) -> Array:
    """Return `[sample_count, 2]` points with zero mean that cover the unit disc evenly."""
    steps = np.arange(sample_count // 2)
    angles = steps * math.pi * (3 - 5**0.5) / 2 + 0.4
    radii = np.sqrt((steps + 0.5) / len(steps))
    half = np.stack([np.cos(angles), np.sin(angles)], axis=1) * radii[:, None]
    return np.concatenate([half, -half])


def _create_kernel_argument(value: ArrayLike) -> Lanes:
    """Wrap a scalar or vector so that it is not compiled into the kernel."""
    if np.ndim(value):
        return mi.Vector3f(*map(_create_kernel_argument, np.asarray(value)))
    return dr.opaque(mi.Float, float(np.asarray(value)))


class _Table:
    """Rows of floats, of which each ray reads one."""

    def __init__(self, *row_blocks: ArrayLike) -> None:
        blocks = [np.reshape(part, (np.shape(part)[0], -1)) for part in row_blocks]
        self._width = blocks[0].shape[1]
        # A row whose length is a power of two is read at once, not float by float.
        self._padded = 2 ** math.ceil(math.log2(self._width))
        values = np.zeros((sum(map(len, blocks)), self._padded), np.float32)
        np.concatenate(blocks, out=values[:, : self._width], casting="unsafe")
        self._values = mi.Float(values.ravel())

    def __getitem__(self, row: Lanes) -> list[Lanes]:
        shape = (self._padded, dr.width(row))
        values = dr.gather(dr.llvm.ad.ArrayXf, self._values, mi.UInt32(row), shape=shape)
        return list(values)[: self._width]


class _MaterialRow(NamedTuple):
    """A row of the table of materials."""

    red: Lanes
    green: Lanes
    blue: Lanes
    label: Lanes
    gloss: Lanes
    dirt: Lanes
    opacity: Lanes
    start: Lanes
    """Of the texture, in blocks of four texels, which float32 counts exactly."""
    size: Lanes
    """Of the texture, or 0."""
    has_holes: Lanes


@dataclass
class _Hit:
    distance: Lanes
    """Infinite for the sky."""
    instance: Lanes
    triangle: Lanes
    weights: Lanes
    pane_distance: Lanes
    """Of the first pane of glass on the way, or infinite."""
    pane_material: Lanes


class Samples(NamedTuple):
    """The results of rays, by pixel and then by sample."""

    colour: Array
    """`[3, pixels]`, linear, averaged over a pixel's samples."""
    inverse_depth: Array
    """In 1 / metres."""
    label: Array
    surface: Array
    """Jumps where the material or its light does, but not with the texture."""


def _create_shape_group(corners: Array) -> Any:
    mesh: Any = mi.Mesh("mesh", face_normals=True)
    faces = np.arange(len(corners) * 3, dtype=np.uint32).reshape(-1, 3)
    positions = corners.reshape(-1, 3).astype(np.float32)
    tensors = dr.llvm.ad
    mesh.from_fields(faces=tensors.TensorXu(faces), positions=tensors.TensorXf(positions))
    return mi.load_dict({"type": "shapegroup", "mesh": mesh}, parallel=False)


class Tracer:
    """A scene's acceleration structure and tables, for rays from near the position of `rig`."""

    def __init__(self, instances: Sequence[MeshInstance], rig: CameraArray) -> None:
        dr.set_thread_count(torch.get_num_threads())
        self._load_geometry(instances)
        self._load_materials(instances)
        self._origin = _create_kernel_argument(rig.position)
        self._yaw = _create_kernel_argument(rig.yaw)
        self._ground_light = self._measure_ground_light()

    def _load_geometry(self, instances: Sequence[MeshInstance]) -> None:
        meshes = list(dict.fromkeys(instance.mesh for instance in instances))
        triangles = [mesh.triangles for mesh in meshes]
        groups = {mesh: _create_shape_group(mesh.triangles.corners) for mesh in meshes}
        triangle_counts = [len(mesh.triangles.faces) for mesh in meshes]
        first_triangles = dict(zip(meshes, np.cumsum([0, *triangle_counts]), strict=False))
        shapes: list[Any] = []
        rows = []
        first_material = 0
        for instance in instances:
            matrix = np.eye(4)
            matrix[:3, :3] = instance.rotation * instance.scale
            matrix[:3, 3] = instance.position
            definition = {
                "type": "instance",
                "group": groups[instance.mesh],
                "to_world": mi.ScalarTransform4f(matrix.tolist()),
            }
            shapes.append(mi.load_dict(definition, parallel=False))
            first_triangle = first_triangles[instance.mesh]
            rows.append([first_triangle, first_material, instance.scale, *instance.rotation.flat])
            first_material += len(instance.materials)
        children = {f"shape{i:05d}": shape for i, shape in enumerate([*groups.values(), *shapes])}
        self._scene = mi.load_dict({"type": "scene", **children}, parallel=False, optimize=False)
        # A hit's `instance_index` follows the scene's order from 1, and is 0 for a miss.
        rows_by_id = {shape.id(): row for shape, row in zip(shapes, rows, strict=True)}
        ordered_rows = [rows_by_id[self._scene.instance(index).id()] for index in range(len(rows))]
        self._instances = _Table([rows[0], *ordered_rows])
        self._faces = _Table(*(block.faces for block in triangles))
        self._directions = _Table(*(block.directions for block in triangles))

    def _load_materials(self, instances: Sequence[MeshInstance]) -> None:
        materials = [material for instance in instances for material in instance.materials]
        used_textures = [material.texture for material in materials if material.texture]
        textures = list(dict.fromkeys([_NOISE_TEXTURE, *used_textures]))
        blocks = [np.pad(texture.texels, (0, -len(texture.texels) % 4)) for texture in textures]
        starts = dict(zip(textures, np.cumsum([0, *map(len, blocks)]) // 4, strict=False))
        self._texels = mi.UInt32(np.concatenate(blocks))

        def create_row(material: Material) -> list[float]:
            row = [*np.divide(material.colour, 255), material.label]
            row += [material.gloss, material.dirt, material.opacity]
            if texture := material.texture:
                return [*row, starts[texture], texture.size, texture.has_holes]
            return [*row, 0, 0, 0]

        self._materials = _Table([create_row(material) for material in materials])

    def _sample_bilinear(self, start: Lanes, size: Lanes, uv: Lanes) -> Lanes:
        """Return the RGBA of the mipmap level of `size` texels that begins at `start`."""
        position = (uv - dr.floor(uv)) * mi.Float(size) - 0.5
        low = dr.floor(position)
        fraction = position - low
        corner = mi.Vector2u(mi.Vector2i(low))

        def fetch_texel(x_step: int, y_step: int) -> Lanes:
            index = ((corner.y + y_step) & (size - 1)) * size + ((corner.x + x_step) & (size - 1))
            packed = dr.gather(mi.UInt32, self._texels, start + index)
            return mi.Vector4f(*(mi.Float((packed >> bits) & 255) for bits in (0, 8, 16, 24)))

        below, above = (
            dr.lerp(fetch_texel(0, y_step), fetch_texel(1, y_step), fraction.x) for y_step in (0, 1)
        )
        return dr.lerp(below, above, fraction.y) * (1 / 255)

    def _sample_trilinear(self, start: Lanes, size: Lanes, uv: Lanes, width: Lanes) -> Lanes:
        """Return the mean colour over a square `width` repeats wide."""
        level = dr.log2(dr.clip(width * mi.Float(size), 1, mi.Float(size)))
        finer = dr.maximum(size >> mi.UInt32(level), 1)
        colours = [
            self._sample_bilinear(
                start + (size * size - level_size * level_size) // 3 * 4, level_size, uv
            )
            for level_size in (finer, dr.maximum(finer >> 1, 1))
        ]
        return mi.Vector3f(dr.lerp(colours[0], colours[1], level - dr.floor(level)).xyz)

    def _sample_texture(
        self, material_row: _MaterialRow, uv: Lanes, steps: Sequence[Lanes]
    ) -> Lanes:
        """Return the mean colour over the parallelogram of `steps`, by anisotropic filtering."""
        lengths = [dr.norm(step) for step in steps]
        longer = dr.select(lengths[0] > lengths[1], *steps)
        length = dr.maximum(*lengths)
        ratio = dr.clip(length / dr.maximum(dr.minimum(*lengths), 1e-9), 1, _MAX_TAP_COUNT)
        needed = dr.clip(dr.minimum(ratio, length * material_row.size) + 0.5, 1, _MAX_TAP_COUNT)
        taps = dr.select(material_row.size > 0, dr.floor(needed), 0)
        start = mi.UInt32(material_row.start) * 4
        size = mi.UInt32(material_row.size)

        def add_tap(tap_index: Lanes, colour_sum: Lanes) -> tuple[Lanes, Lanes]:
            position = uv + longer * ((tap_index + 0.5) / taps - 0.5)
            return tap_index + 1, colour_sum + self._sample_trilinear(
                start, size, position, length / ratio
            )

        _, colour_sum = dr.while_loop(
            (mi.Float(0), mi.Vector3f(0)), lambda tap_index, _: tap_index < taps, add_tap
        )
        return dr.select(taps > 0, colour_sum / taps, 1)

    def _sample_noise(self, uv: Lanes, width: Lanes) -> Lanes:
        """Return smooth noise with a standard deviation of about 1."""
        grey = self._sample_trilinear(mi.UInt32(0), mi.UInt32(_NOISE_TEXTURE.size), uv, width).x
        return (grey - 0.5) * (255 / 40)

    def _get_material(self, instance: Lanes, triangle_index: Lanes) -> Lanes:
        return self._instances[instance][1] + self._faces[triangle_index][6]

    def _get_uv(self, triangle_index: Lanes, weights: Lanes) -> Lanes:
        return _interpolate_corners(self._faces[triangle_index][:6], weights, mi.Vector2f)

    def _cast_rays(self, origin: Lanes, ray_direction: Lanes, active_mask: Lanes) -> _Hit:
        """Return the first opaque hit along each ray."""

        def advance_ray(
            active_mask: Lanes, layer_count: Lanes, start_distance: Lanes, hit: _Hit
        ) -> tuple[Lanes, ...]:
            ray = mi.Ray3f(origin + ray_direction * start_distance, ray_direction)
            result = self._scene.ray_intersect_preliminary(ray, coherent=True)
            valid = result.is_valid()
            distance = dr.select(valid, start_distance + result.t, dr.inf)
            instance = result.instance_index & valid
            triangle_index = (mi.UInt32(self._instances[instance][0]) + result.prim_index) & valid
            material = self._get_material(instance, triangle_index)
            material_row = _MaterialRow(*self._materials[material])
            weights = dr.select(valid, result.prim_uv, 0)

            def is_clear() -> Lanes:
                start = mi.UInt32(material_row.start) * 4
                size = mi.UInt32(material_row.size)
                return (
                    self._sample_bilinear(start, size, self._get_uv(triangle_index, weights)).w
                    < 0.5
                )

            clear = dr.if_stmt(
                (), valid & (material_row.has_holes > 0), is_clear, lambda: mi.Bool(False)
            )
            pane = valid & ~clear & (material_row.opacity < 1)
            first_pane = pane & dr.isinf(hit.pane_distance)
            hit = _Hit(
                distance,
                instance,
                triangle_index,
                weights,
                dr.select(first_pane, distance, hit.pane_distance),
                dr.select(first_pane, material, hit.pane_material),
            )
            through = (clear | pane) & (layer_count < _MAX_LAYER_COUNT)
            return through, layer_count + 1, distance * 1.00001 + 1e-4, hit

        nothing = _Hit(
            mi.Float(dr.inf), mi.UInt32(0), mi.UInt32(0), mi.Point2f(0), mi.Float(dr.inf),
            mi.Float(0),
        )  # fmt: skip
        state = (mi.Bool(active_mask), mi.UInt32(0), mi.Float(0), nothing)
        return dr.while_loop(state, lambda active_mask, *_: active_mask, advance_ray)[-1]

    def _measure_ground_light(self) -> Lanes:
        """Return the sky visibility of each ground position. Near occluders weigh most."""
        index = dr.arange(mi.UInt32, _MAP_SIZE**2 * _SKY_RAYS)
        column, row = (
            mi.Float(i % _MAP_SIZE) / (_MAP_SIZE - 1) for i in (index, index // _MAP_SIZE)
        )
        sin, cos = dr.sincos(self._yaw + (column * 2 - 1) * _MAP_BEARING)
        away = _MAP_NEAR * dr.exp(row * math.log(_MAP_FAR / _MAP_NEAR))
        position = mi.Point3f(self._origin.x + sin * away, _ABOVE_KERB, self._origin.z + cos * away)
        x, z = _Table(create_disc_samples(_SKY_RAYS))[index // _MAP_SIZE**2]
        ray = mi.Ray3f(position, mi.Vector3f(x, dr.sqrt(1 - x * x - z * z), z))
        distance = self._scene.ray_intersect_preliminary(ray, coherent=True).t
        blocked = dr.select(dr.isfinite(distance), 0.3 + 0.62 * dr.exp(-distance / 4), 0)
        light = 1 - blocked.numpy().reshape(_SKY_RAYS, _MAP_SIZE, _MAP_SIZE).mean(0)
        for axis in (0, 1):
            light = (np.roll(light, 1, axis) + 2 * light + np.roll(light, -1, axis)) / 4
        return mi.Float(light.ravel())

    def _compute_sky_visibility(self, position: Lanes) -> Lanes:
        """Return the sky visibility at `position`, estimated from the ground below it."""
        away = position - self._origin
        sin, cos = dr.sincos(self._yaw)
        bearing = dr.atan2(away.x * cos - away.z * sin, away.x * sin + away.z * cos)
        distance = dr.maximum(dr.norm(away.xz), _MAP_NEAR)
        fractions = mi.Vector2f(
            bearing / _MAP_BEARING / 2 + 0.5,
            dr.log(distance / _MAP_NEAR) / math.log(_MAP_FAR / _MAP_NEAR),
        )
        cell = dr.clip(fractions * (_MAP_SIZE - 1), 0, _MAP_SIZE - 1.001)
        fraction = cell - dr.floor(cell)
        first = mi.UInt32(cell.y) * _MAP_SIZE + mi.UInt32(cell.x)
        steps = (0, 1, _MAP_SIZE, _MAP_SIZE + 1)
        around = [dr.gather(mi.Float, self._ground_light, first + step) for step in steps]
        near, far = (dr.lerp(around[i], around[i + 1], fraction.x) for i in (0, 2))
        height = dr.maximum(position.y - _ABOVE_KERB, 0)
        return dr.lerp(0.9, dr.lerp(near, far, fraction.y), dr.exp(height * -1.6))

    def _shade_sky(self, light: Daylight, ray_direction: Lanes, filter_width: float) -> Lanes:
        height = dr.maximum(ray_direction.y, 0)
        clear = dr.lerp(
            _create_kernel_argument(light.zenith),
            _create_kernel_argument(light.horizon),
            dr.exp(height * -4),
        )
        overhead = ray_direction.xz / (height + 0.2) * 0.12 + _create_kernel_argument(
            light.cloud_shift
        )
        density = (
            self._sample_noise(overhead, mi.Float(filter_width)) * 0.45
            + _create_kernel_argument(light.cloud_cover)
            - 0.4
        )
        cloud = 1.15 - 0.4 * dr.clip(density - 0.5, 0, 1)
        return mi.Vector3f(dr.lerp(clear, cloud, dr.clip(density * 1.5, 0, 0.92)))

    def _shade_reflection(self, light: Daylight, ray_direction: Lanes) -> Lanes:
        """Return the sky, above a dim skyline that approximates the street."""
        skyline = self._sample_noise(
            ray_direction.xz * 0.3 + ray_direction.y * 0.05, mi.Float(0.02)
        )
        above = dr.clip((ray_direction.y - 0.15 - 0.12 * skyline) * 10, 0, 1)
        sky = (
            dr.lerp(
                _create_kernel_argument(light.zenith), _create_kernel_argument(light.horizon), 0.6
            )
            * 1.3
        )
        return dr.lerp(0.2 + 0.05 * skyline, sky, above)

    def _shade_hit(
        self,
        light: Daylight,
        hit: _Hit,
        origin: Lanes,
        ray_direction: Lanes,
        steps: Sequence[Lanes],
    ) -> tuple[Lanes, Lanes, Lanes]:
        """Return colour, label and surface. `steps` are the ray differentials, right and down."""
        material = self._get_material(hit.instance, hit.triangle)
        material_row = _MaterialRow(*self._materials[material])
        _, _, scale, *entries = self._instances[hit.instance]
        rotation = mi.Matrix3f(*entries)
        directions = self._directions[hit.triangle]
        shade = self._faces[hit.triangle][7]
        along_u, along_v = (rotation @ mi.Vector3f(*directions[i : i + 3]) for i in (9, 12))
        face = dr.normalize(dr.cross(dr.normalize(along_u), dr.normalize(along_v)))
        face = dr.mulsign(face, -dr.dot(face, ray_direction))
        smooth = rotation @ _interpolate_corners(directions[:9], hit.weights, mi.Vector3f)
        normal = dr.normalize(dr.mulsign(smooth, dr.dot(smooth, face)) + face * 1e-3)
        position = origin + ray_direction * hit.distance

        facing = dr.minimum(dr.dot(face, ray_direction), -1e-4)
        displacements = [
            (s - ray_direction * (dr.dot(face, s) / facing)) * hit.distance for s in steps
        ]
        uv_steps = [
            mi.Vector2f(dr.dot(along_u, m), dr.dot(along_v, m)) / scale for m in displacements
        ]
        paint = self._sample_texture(
            material_row, self._get_uv(hit.triangle, hit.weights), uv_steps
        )
        paint *= mi.Vector3f(material_row.red, material_row.green, material_row.blue) * shade
        stain = mi.Vector2f(position.x + 0.7 * position.y, position.z + 0.4 * position.y) / 17
        paint *= 1 + material_row.dirt * self._sample_noise(
            stain, dr.maximum(*map(dr.norm, displacements)) / 17
        )

        towards_sun = _create_kernel_argument(light.towards_sun)
        slant = dr.dot(normal, towards_sun)
        # Leaves let light through.
        slant = dr.select(
            material_row.label == c.VEGETATION, dr.maximum(slant, -0.5 * slant), slant
        )
        lifted = position + dr.mulsign(face, dr.dot(face, towards_sun)) * 0.004 + towards_sun * 0.02
        sunlit = (slant > 0) & dr.isinf(self._cast_rays(lifted, towards_sun, slant > 0).distance)
        openness = self._compute_sky_visibility(position + normal * 0.15)
        ambient = (0.7 + 0.3 * normal.y + 0.1 * dr.dot(normal, towards_sun)) * openness
        lit = (
            _create_kernel_argument(light.sun) * (slant & sunlit)
            + _create_kernel_argument(light.ambient) * ambient
        )

        ray = dr.normalize(ray_direction)
        cosine = dr.clip(-dr.dot(normal, ray), 0, 1)
        mirror = material_row.gloss * (1 + 3 * dr.square(dr.square(1 - cosine))) * openness
        reflection = self._shade_reflection(light, ray + normal * (2 * cosine))
        colour = dr.lerp(dr.square(paint) * lit, reflection, dr.minimum(mirror, 0.7))
        colour = dr.lerp(
            _create_kernel_argument(light.horizon),
            colour,
            dr.exp(-_create_kernel_argument(light.haze) * hit.distance),
        )
        return colour, material_row.label, material * 4 + dr.sqrt(lit.y) + shade

    def compute_inverse_depth(self, rays: Rays) -> Array:
        """Return the inverse depth of each ray's hit."""
        hit = self._cast_rays(*_generate_rays(rays), True)
        return (1 / dr.minimum(hit.distance, hit.pane_distance)).numpy()

    def trace_rays(self, rays: Rays, light: Daylight) -> Samples:
        """Cast and shade the rays."""
        (origin, ray_direction) = _generate_rays(rays)
        spots = rays.pattern
        x_step, down, _ = map(_create_kernel_argument, rays.rig.axes)
        footprint = _create_kernel_argument(
            (1.0 if len(spots) == 1 else 0.6) / rays.rig.focal / rays.size[1]
        )

        hit = self._cast_rays(origin, ray_direction, True)
        colour, label, surface = dr.if_stmt(
            (),
            dr.isfinite(hit.distance),
            lambda: self._shade_hit(
                light, hit, origin, ray_direction, (x_step * footprint, down * footprint)
            ),
            lambda: (
                self._shade_sky(light, dr.normalize(ray_direction), 0),
                mi.Float(c.SKY),
                mi.Float(-4),
            ),
        )
        pane = _MaterialRow(*self._materials[hit.pane_material])
        glazed = dr.isfinite(hit.pane_distance)
        tint = dr.square(mi.Vector3f(pane.red, pane.green, pane.blue)) * _create_kernel_argument(
            light.ambient
        )
        colour = dr.lerp(colour, tint, pane.opacity & glazed) * _create_kernel_argument(
            light.exposure
        )
        inverse_depth = 1 / dr.minimum(hit.distance, hit.pane_distance)
        label = dr.select(glazed, pane.label, label)
        surface = surface + (mi.Float(2) & glazed)
        dr.eval(colour, inverse_depth, label, surface)
        mean = np.stack([dr.block_sum(channel, len(spots)).numpy() for channel in colour])
        return Samples(mean / len(spots), inverse_depth.numpy(), label.numpy(), surface.numpy())


def _generate_rays(rays: Rays) -> tuple[Lanes, Lanes]:
    """Return origins and directions. Directions have unit z, so distance equals depth."""
    rig = rays.rig
    (top, left, *sides) = rays.window
    height, width, sample_count = (dr.opaque(mi.UInt32, n) for n in (*sides, len(rays.pattern)))
    pixel_indices = rays.pixel_indices
    if pixel_indices is None:
        pixel_indices = np.arange(len(rays.offsets) * math.prod(sides))
    index = dr.arange(mi.UInt32, len(pixel_indices) * len(rays.pattern))
    pixel = dr.gather(mi.UInt32, mi.UInt32(pixel_indices.astype(np.uint32)), index // sample_count)
    line = pixel // width
    du, dv = _Table(rays.offsets)[line // height]
    dy, dx = _Table(rays.pattern)[index % sample_count]
    x_step, down, forward = map(_create_kernel_argument, rig.axes)
    focal = _create_kernel_argument(rig.focal * rays.size[1])
    far = _create_kernel_argument(rig.far * rays.size[1])
    x = (
        mi.Float(pixel - line * width)
        + _create_kernel_argument(left - (rays.size[1] - 1) / 2)
        + dx
        + far * dv
    )
    y = (
        mi.Float(line % height)
        + _create_kernel_argument(top - (rays.size[0] - 1) / 2)
        + dy
        + far * du
    )
    origin = _create_kernel_argument(rig.position) + (
        x_step * dv + down * du
    ) * _create_kernel_argument(rig.baseline)
    return origin, forward + (x_step * x + down * y) / focal


def _interpolate_corners(row: list[Lanes], weights: Lanes, vector_type: type) -> Lanes:
    """Interpolate a triangle's three corner values with barycentric `weights`."""
    step = len(row) // 3
    first, second, third = (vector_type(*row[i : i + step]) for i in range(0, len(row), step))
    return first + (second - first) * weights.x + (third - first) * weights.y

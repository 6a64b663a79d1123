"""Random scenes: abstract layers, close-ups of objects in a room, and streets.

Lengths are in pixels of the centre view, and disparity in pixels per unit of view offset.
"""

import math
from dataclasses import dataclass, replace
from random import Random

SURFACE_COUNT = 12
_UNBOUNDED = 1e4


@dataclass(frozen=True)
class Surface:
    """A plane with relief, cut to a shape. Every field is a number, so that surfaces batch."""

    y: float = 0
    x: float = 0
    disparity: float = 0
    """At `(y, x)`."""
    slope_y: float = 0
    slope_x: float = 0
    dome_height: float = 0
    relief_height: float = 0

    half_height: float = _UNBOUNDED
    half_width: float = _UNBOUNDED
    angle: float = 0
    roundness: float = 0
    """0 for a rectangle, 1 for an ellipse."""
    outline_roughness: float = 0
    outline_frequency: float = 0.05
    hole_threshold: float = 9
    """The surface has holes where a noise of unit variance exceeds this."""
    bar_period: float = 10
    bar_width: float = 20
    bar_taper: float = 0
    """The change of `bar_width` per pixel along the bars."""
    crossbar_width: float = -9

    red: float = 0.5
    green: float = 0.5
    blue: float = 0.5
    colour_variation: float = 0.3
    shading: float = 0.05
    noise_contrast: float = 0
    noise_exponent: float = 1
    noise_cutoff: float = 0.5
    noise_anisotropy: float = 1
    patch_contrast: float = 0
    patch_threshold: float = 0
    tile_contrast: float = 0
    line_contrast: float = 0
    line_fraction: float = 0.1
    tile_height: float = 10
    tile_width: float = 10
    tile_distortion: float = 0
    perspective: float = 0
    """The growth of the tiles per pixel down the image, as a fraction."""
    contrast_variation: float = 0
    lighting: float = 0
    """How strongly the relief is shaded."""
    shadow: float = 0
    """The darkening by the surfaces in front."""
    highlight: float = 0
    reflection: float = 0
    reflection_depth: float = 0
    """The disparity by which highlights and reflections lie behind the surface."""


def sample_log_uniform(rng: Random, low: float, high: float) -> float:
    """Return a number between `low` and `high` whose logarithm is uniform."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _sample_material(rng: Random, plain_probability: float, gloss_probability: float) -> Surface:
    """Return an unbounded surface with a random appearance."""
    is_plain = rng.random() < plain_probability
    is_uniform = is_plain and rng.random() < 0.35
    contrast = sample_log_uniform(rng, *((0.0005, 0.012) if is_plain else (0.008, 0.2)))
    contrast *= not is_uniform
    grey, saturation = rng.uniform(0.05, 0.85), sample_log_uniform(rng, 0.01, 0.2)
    red, green, blue = (min(max(rng.gauss(grey, saturation), 0.03), 1) for _ in range(3))
    tile_height = sample_log_uniform(rng, 3, 70)
    is_glossy = rng.random() < gloss_probability

    def sample_contrast(probability: float) -> float:
        return contrast * rng.uniform(-3, 3) * (rng.random() < probability)

    return Surface(
        red=red,
        green=green,
        blue=blue,
        colour_variation=sample_log_uniform(rng, 0.05, 0.8),
        shading=sample_log_uniform(rng, 0.005, 0.15) * (not is_uniform),
        noise_contrast=contrast * rng.choice([1, 0.7, 0.4, 0.1]),
        noise_exponent=rng.uniform(0.2, 1.7),
        noise_cutoff=sample_log_uniform(rng, 0.15, 0.9),
        noise_anisotropy=rng.choice([1, 1, 1, 1, 0.25, 4, 0.03, 30]),
        patch_contrast=sample_contrast(0.35),
        patch_threshold=rng.uniform(0, 2.2),
        tile_contrast=sample_contrast(0.35),
        line_contrast=sample_contrast(0.3),
        line_fraction=rng.choice([0.05, 0.1, 0.2, 0.5]),
        tile_height=tile_height,
        tile_width=tile_height * rng.choice([1, 1, 0.4, 2.5, 100]),
        tile_distortion=rng.choice([0, 0, 0.1, 1]),
        contrast_variation=rng.choice([0, 0.3, 1.2]),
        shadow=rng.uniform(0, 0.6) * (rng.random() < 0.6 and not is_uniform),
        highlight=is_glossy * sample_log_uniform(rng, 0.02, 0.4),
        reflection=is_glossy * sample_log_uniform(rng, 0.002, 0.06),
        reflection_depth=sample_log_uniform(rng, 0.3, 5),
    )


def _sample_angle(rng: Random) -> float:
    return rng.choice([0, math.pi / 2, rng.uniform(0, math.pi)]) + rng.gauss(0, 0.05)


def _add_bars(rng: Random, surface: Surface) -> Surface:
    period = sample_log_uniform(rng, 5, 60)
    width = max(0.8, period * rng.uniform(0.08, 0.75))
    crossbar_width = width if rng.random() < 0.45 else -9
    taper = rng.choice([0, 0, 0.5]) * period / (surface.half_height + 10)
    return replace(
        surface, bar_period=period, bar_width=width, bar_taper=taper, crossbar_width=crossbar_width
    )


def _add_foliage(rng: Random, surface: Surface) -> Surface:
    return replace(
        surface,
        roundness=1,
        outline_roughness=rng.uniform(0.1, 0.3) * min(surface.half_height, surface.half_width),
        outline_frequency=sample_log_uniform(rng, 0.03, 0.25),
        hole_threshold=rng.uniform(-1.1, 1.6),
    )


def _sample_object(
    rng: Random,
    size: tuple[int, int],
    far_disparity: float,
    disparity_span: float,
    material: Surface,
) -> Surface:
    """Return a blob, box, rod, grating or foliage at a random position."""
    slope = sample_log_uniform(rng, 0.03, 1) * disparity_span / size[0]
    radius = sample_log_uniform(rng, 0.04, 0.45) * size[0]
    surface = replace(
        material,
        y=rng.uniform(0, size[0]),
        x=rng.uniform(0, size[1]),
        disparity=far_disparity + disparity_span * rng.uniform(0.1, 0.95),
        slope_y=rng.gauss(0, slope),
        slope_x=rng.gauss(0, slope),
        half_height=radius * rng.uniform(0.6, 2),
        half_width=radius,
        angle=_sample_angle(rng),
    )
    shape = rng.choices(["blob", "box", "rod", "grating", "foliage"], [2.5, 3, 2, 2, 1.3])[0]
    if shape == "blob":
        return _add_curvature(rng, surface, disparity_span)
    if shape == "rod":
        half_width = sample_log_uniform(rng, 0.4, 5)
        return replace(
            surface, half_height=3 * radius, half_width=half_width, roundness=rng.random()
        )
    if shape == "grating":
        return _add_bars(rng, replace(surface, half_width=radius + 0.1 * size[0]))
    if shape == "foliage":
        return _add_foliage(rng, surface)
    if rng.random() < 0.4:  # a box with bevelled sides
        return replace(
            _add_curvature(rng, surface, disparity_span),
            roundness=0,
            outline_roughness=0,
            relief_height=0,
        )
    return surface


def _add_curvature(rng: Random, surface: Surface, disparity_span: float) -> Surface:
    radius = min(surface.half_height, surface.half_width)
    dome_height = min(0.15 * radius, disparity_span * rng.uniform(0.03, 0.35))
    return replace(
        surface,
        roundness=rng.uniform(0.6, 1),
        outline_roughness=radius * rng.uniform(0, 0.2),
        outline_frequency=sample_log_uniform(rng, 0.008, 0.05),
        dome_height=dome_height,
        relief_height=min(0.9, dome_height * rng.uniform(0, 0.35)),
        lighting=rng.uniform(0.1, 0.7),
    )


def _sample_background(
    rng: Random,
    size: tuple[int, int],
    far_disparity: float,
    disparity_span: float,
    material: Surface,
) -> Surface:
    slope = rng.choice([0, 0.05, 0.15, 0.3]) * disparity_span
    slope_y, slope_x = (rng.uniform(-slope, slope) for _ in range(2))
    return replace(
        material,
        y=size[0] / 2,
        x=size[1] / 2,
        disparity=far_disparity + (abs(slope_y) + abs(slope_x)) / 2,
        slope_y=slope_y / size[0],
        slope_x=slope_x / size[1],
        angle=_sample_angle(rng),
        relief_height=min(0.8, 0.04 * disparity_span) * rng.random() * (rng.random() < 0.25),
    )


def sample_layers(
    rng: Random, size: tuple[int, int], far_disparity: float, disparity_span: float
) -> list[Surface]:
    """Return an abstract scene of layers in front of a background.

    Args:
        rng: The source of randomness.
        size: The image's height and width.
        far_disparity: The disparity of the background.
        disparity_span: The approximate range of disparity in front of it.
    """
    background = _sample_background(
        rng, size, far_disparity, disparity_span, _sample_material(rng, 0.2, 0.05)
    )
    objects = []
    for _ in range(rng.choice([0, 2, 4, 6, 8, 11, 11, 11])):
        # Some objects are camouflaged, so that only parallax shows them.
        material = _sample_material(rng, 0.2, 0.1)
        if rng.random() < 0.2:
            material = replace(
                material, red=background.red, green=background.green, blue=background.blue
            )
        objects.append(_sample_object(rng, size, far_disparity, disparity_span, material))
    return [background, *sorted(objects, key=lambda surface: surface.disparity)]


def sample_close_up(
    rng: Random, size: tuple[int, int], far_disparity: float, disparity_span: float
) -> list[Surface]:
    """Return large curved objects, often plain and glossy, in front of walls and a floor.

    Args:
        rng: The source of randomness.
        size: The image's height and width.
        far_disparity: The disparity of the background.
        disparity_span: The approximate range of disparity in front of it.
    """
    height, width = size
    wall = _sample_background(
        rng, size, far_disparity, disparity_span, _sample_material(rng, 0.6, 0.15)
    )
    room = [wall]
    if rng.random() < 0.6:
        horizon = rng.uniform(0.4, 0.9) * height
        floor = _sample_material(rng, 0.35, 0.3)
        slope = disparity_span * rng.uniform(0.4, 1) / (1.2 * height - horizon)
        room.append(replace(floor, y=horizon, x=width / 2, disparity=wall.disparity, slope_y=slope))
    if rng.random() < 0.4:
        corner, sign = rng.uniform(0.1, 0.9) * width, rng.choice([-1, 1])
        material = wall if rng.random() < 0.5 else _sample_material(rng, 0.5, 0.1)
        slope = sign * disparity_span * rng.uniform(0.3, 1) / width
        room.append(replace(material, x=corner, disparity=wall.disparity, slope_x=slope))

    objects = []
    material = _sample_material(rng, 0.7, 0.7)
    y, x = rng.uniform(0.2, 0.8) * height, rng.uniform(0.2, 0.8) * width
    disparity = far_disparity + disparity_span * rng.uniform(0.3, 0.7)
    # Overlapping blobs of one material form a sculpture that occludes itself.
    for index in range(rng.randint(1, 5)):
        radius = rng.uniform(0.2, 0.55) * height / (1 + index / 2)
        blob = replace(
            material,
            y=rng.gauss(y, 0.25 * height),
            x=rng.gauss(x, 0.2 * height),
            disparity=disparity + disparity_span * rng.uniform(-0.1, 0.2),
            slope_y=rng.gauss(0, 0.2 * disparity_span / height),
            slope_x=rng.gauss(0, 0.2 * disparity_span / height),
            half_height=radius * rng.uniform(0.8, 1.6),
            half_width=radius,
            angle=_sample_angle(rng),
        )
        objects.append(_add_curvature(rng, blob, disparity_span))
    for _ in range(rng.randint(0, 4)):
        objects.append(
            _sample_object(
                rng, size, far_disparity, disparity_span, _sample_material(rng, 0.35, 0.3)
            )
        )
    return [*room, *sorted(objects, key=lambda surface: surface.disparity)]


def sample_street(
    rng: Random, size: tuple[int, int], far_disparity: float, disparity_span: float
) -> list[Surface]:
    """Return a sky, a road, facades, and vehicles, poles, fences and trees that stand on it.

    Args:
        rng: The source of randomness.
        size: The image's height and width.
        far_disparity: The disparity of the background.
        disparity_span: The approximate range of disparity in front of it.
    """
    height, width = size
    horizon, vanishing_x = rng.uniform(0.25, 0.6) * height, rng.uniform(0.2, 0.8) * width
    ground_slope = disparity_span * rng.uniform(0.7, 1) / (height - horizon)
    whiteness = rng.uniform(0, 1.3)
    sky = Surface(
        disparity=far_disparity,
        red=0.35 + 0.6 * whiteness,
        green=0.55 + 0.42 * whiteness,
        blue=0.85 + 0.15 * whiteness,
        shading=rng.choice([0, 0, 0.005, 0.03]),
        noise_contrast=rng.choice([0, 0, 0.01, 0.05]),
        noise_exponent=2,
    )
    skyline = replace(
        _sample_material(rng, 0.1, 0),
        y=height,
        x=vanishing_x,
        disparity=far_disparity + disparity_span * rng.uniform(0.01, 0.1),
        half_height=height - horizon * rng.uniform(0.2, 0.95),
        outline_roughness=rng.uniform(0, 0.07) * height,
        outline_frequency=sample_log_uniform(rng, 0.01, 0.2),
    )
    grey = rng.uniform(0.15, 0.7)
    road = replace(
        _sample_material(rng, 0.35, 0.3),
        y=height,
        x=vanishing_x,
        disparity=far_disparity + ground_slope * (height - horizon),
        slope_y=ground_slope,
        slope_x=rng.gauss(0, 0.025 * ground_slope),
        relief_height=rng.uniform(0, 0.004) * disparity_span,
        red=grey,
        green=grey,
        blue=grey * rng.uniform(0.92, 1.1),
        line_contrast=rng.uniform(0, 0.5) * (rng.random() < 0.7),
        line_fraction=rng.uniform(0.02, 0.08),
        tile_width=rng.uniform(0.3, 1) * width,
        tile_height=rng.choice([0.5, 3, 100]) * height,
        perspective=1 / (height - horizon),
        noise_anisotropy=rng.choice([1, 0.5, 0.25]),
        reflection_depth=disparity_span * rng.uniform(0.05, 0.6),
    )
    facades = []
    for sign in (-1, 1):
        if rng.random() < 0.75:
            facade = replace(
                _sample_material(rng, 0.25, 0.15),
                y=height,
                x=vanishing_x + sign * width * rng.uniform(0.55, 0.7),
                slope_x=sign * min(ground_slope * rng.uniform(0.1, 0.6), disparity_span / width),
                half_height=height * rng.uniform(0.6, 1.6),
                half_width=width / 2,
                angle=rng.gauss(0, 0.04),
            )
            facade = replace(
                facade, disparity=far_disparity + facade.slope_x * (facade.x - vanishing_x)
            )
            if rng.random() < 0.35:
                facade = replace(_add_foliage(rng, facade), outline_roughness=6, relief_height=0.5)
            facades.append(facade)

    objects = []
    for _ in range(rng.randint(2, SURFACE_COUNT - 3 - len(facades))):
        camera_height = (height - horizon) * rng.uniform(0.1, 1.05)
        category = rng.choices(["vehicle", "pole", "person", "fence", "tree"], [4, 2, 1, 1, 2])[0]
        # Half the height and width, and the clearance above the road, in camera heights.
        half_height, half_width, clearance = {
            "vehicle": (rng.uniform(0.4, 0.8), rng.uniform(0.5, 1.4), 0),
            "pole": (rng.uniform(0.5, 2.5), rng.uniform(0.015, 0.07), 0),
            "person": (0.55, 0.16, 0),
            "fence": (rng.uniform(0.25, 0.6), rng.uniform(1, 3), 0),
            "tree": (rng.uniform(0.4, 1.5), rng.uniform(0.5, 1.3), rng.choice([0, 1.3])),
        }[category]
        is_vehicle = category == "vehicle"
        surface = replace(
            _sample_material(rng, *((0.5, 0.9) if is_vehicle else (0.2, 0))),
            y=horizon + camera_height * (1 - half_height - clearance),
            x=rng.uniform(0, width),
            disparity=far_disparity + ground_slope * camera_height,
            slope_x=rng.gauss(0, 0.15 * ground_slope),
            half_height=half_height * camera_height,
            half_width=max(0.5, half_width * camera_height),
        )
        if is_vehicle:
            surface = replace(
                _add_curvature(rng, surface, 0.2 * disparity_span),
                roundness=rng.uniform(0.2, 0.8),
                slope_y=ground_slope * rng.uniform(0, 0.25),
                tile_contrast=rng.uniform(0, 0.4),
                tile_height=surface.half_height * rng.uniform(0.4, 1),
                tile_width=surface.half_width * rng.uniform(0.4, 1.5),
                reflection=sample_log_uniform(rng, 0.005, 0.1),
                reflection_depth=(surface.disparity - far_disparity)
                * sample_log_uniform(rng, 0.03, 0.9),
            )
        elif category == "fence":
            surface = _add_bars(rng, surface)
        elif category != "pole":
            surface = _add_foliage(rng, surface)
        objects.append(surface)
    return [sky, skyline, road, *facades, *sorted(objects, key=lambda surface: surface.disparity)]

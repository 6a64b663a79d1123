"""Read vector annotations, LabelMe's JSON and "CVAT for images" XML, and rasterise them."""

import base64
import io
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw

from lfzoo.classes import IGNORE, Colour
from lfzoo.errors import LFZooError, LFZooValueError
from lfzoo.io.files import File, translate_read_errors
from lfzoo.io.limits import check_size

type Size = tuple[int, int]
type Point = tuple[float, float]

# LabelMe's export draws lines and points at these sizes. CVAT defines none.
_LABELME_LINE_WIDTH = 10
_LABELME_POINT_RADIUS = 5
_CVAT_LINE_WIDTH = 3
_CVAT_POINT_RADIUS = 2

_STROKE_TYPES = ("line", "linestrip", "point", "points", "polyline")


@dataclass(frozen=True)
class Annotation:
    """The rasterised shapes of one image. Later shapes cover earlier ones.

    Attributes:
        indices: uint8 `[H, W]`: 0 where nothing is drawn, and otherwise 1 + an index in `names`.
        names: The class names of the shapes.
        stroke_names: Those of `names` that label a line or a point.
        has_regions: Whether any shape is an area, and not a line or a point.
        image_name: The name of the annotated image's file, or an empty string.
    """

    indices: NDArray[np.uint8]
    names: list[str]
    stroke_names: frozenset[str]
    has_regions: bool
    image_name: str


@dataclass(frozen=True)
class CvatImage:
    """An `<image>` element of a CVAT file, with the labels that its task declares."""

    file: File
    element: ElementTree.Element
    label_colours: dict[str, Colour | None]

    @property
    def path(self) -> PurePosixPath:
        """The image's path as it was uploaded to CVAT."""
        return _parse_path(self.element.get("name", ""))

    def __str__(self) -> str:
        return f"{self.file} (image {self.path})"


def is_labelme_file(file: File) -> bool:
    """Return whether the JSON `file` has one of LabelMe's keys, or is truncated to nothing."""
    with translate_read_errors(file, "JSON"):
        content = file.read_bytes().replace(b"\0", b"")  # The keys are ASCII in UTF-16 too.
    return not content or b'"shapes"' in content or b'"imageData"' in content


def read_labelme_file(file: File, get_view_size: Callable[[], Size]) -> Annotation:
    """Rasterise a LabelMe file as LabelMe's own export does.

    Args:
        file: The JSON file.
        get_view_size: Returns the height and width, for a file that omits them.
    """
    with _translate_errors(file, "LabelMe"):
        document = json.loads(file.read_bytes())
        size = document.get("imageHeight"), document.get("imageWidth")
        height, width = get_view_size() if None in size else map(int, size)
        shapes = [
            (shape["label"], shape.get("shape_type") or "polygon", shape)
            for shape in document["shapes"]
        ]
        image_name = _parse_path(document.get("imagePath") or "").name
        return _rasterise_shapes(file, shapes, (height, width), _draw_labelme_shape, image_name)


def read_cvat_file(file: File) -> list[CvatImage]:
    """Return the images that have shapes in a CVAT file; for any other XML file, none.

    Args:
        file: An XML file.
    """
    with _translate_errors(file, "CVAT"):
        content = file.read_bytes()
        if content and b"<annotations" not in content.replace(b"\0", b""):
            return []
        root = ElementTree.fromstring(content)
        if root.find("track") is not None:
            raise ValueError('it has video tracks; export it as "CVAT for images"')
        label_colours: dict[str, Colour | None] = {}
        for label in root.iterfind("meta/*/labels/label"):
            if label.findtext("type") not in ("tag", "skeleton") and not label.findtext("parent"):
                colour = (label.findtext("color") or "").strip()
                name = " ".join(label.findtext("name", "").split())
                label_colours[name] = ImageColor.getrgb(colour)[:3] if colour else None
    # CVAT lists every uploaded image, whether it was annotated or not.
    return [
        CvatImage(file, element, label_colours)
        for element in root.iterfind("image")
        if any(child.tag != "tag" for child in element)
    ]


def rasterise_cvat_image(image: CvatImage) -> Annotation:
    """Rasterise the shapes of `image` in their z-order."""
    with _translate_errors(image, "CVAT"):
        size = int(image.element.attrib["height"]), int(image.element.attrib["width"])
        elements = [child for child in image.element if child.tag != "tag"]
        elements.sort(key=lambda child: int(child.get("z_order", 0)))
        shapes = [(child.attrib["label"], child.tag, child.attrib) for child in elements]
        return _rasterise_shapes(image, shapes, size, _draw_cvat_shape, image.path.name)


@contextmanager
def _translate_errors(source: object, tool_name: str) -> Iterator[None]:
    try:
        yield
    except LFZooError:
        raise
    except (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
        ElementTree.ParseError,
        Image.DecompressionBombError,
    ) as error:
        raise LFZooValueError(
            f"{source} is truncated or not a valid {tool_name} file "
            f"({type(error).__name__}: {error}); save it again with {tool_name}"
        ) from error


def _parse_path(path: str) -> PurePosixPath:
    return PurePosixPath(path.strip().replace("\\", "/"))


def _rasterise_shapes(
    source: object,
    shapes: list[tuple[str, str, Any]],
    size: Size,
    draw_shape: Callable[[Image.Image, str, Any, int], None],
    image_name: str,
) -> Annotation:
    """Draw `shapes`, each a class name, a shape type and the tool's fields."""
    check_size((1, 1), size, source)
    shapes = [
        (" ".join(name.split()), shape_type, shape_fields)
        for name, shape_type, shape_fields in shapes
    ]
    names = list(dict.fromkeys(name for name, _, _ in shapes))
    has_valid_names = all(re.fullmatch(r"[^\x00-\x1f]+", name) for name in names)
    if len(names) >= IGNORE or not has_valid_names or min(size) < 1:
        raise ValueError(f"it has the labels {names[:6]} on {size[1]}x{size[0]} pixels")
    canvas = Image.new("L", size[::-1])
    for name, shape_type, shape_fields in shapes:
        draw_shape(canvas, shape_type, shape_fields, names.index(name) + 1)
    stroke_names = frozenset(name for name, shape_type, _ in shapes if shape_type in _STROKE_TYPES)
    has_regions = any(shape_type not in _STROKE_TYPES for _, shape_type, _ in shapes)
    return Annotation(np.asarray(canvas), names, stroke_names, has_regions, image_name)


def _parse_points(coordinates: Sequence[Sequence[Any]], canvas: Image.Image) -> list[Point]:
    points = [(float(x), float(y)) for x, y in coordinates]
    limit = 8 * max(canvas.size)
    if not points or not all(abs(x) < limit and abs(y) < limit for x, y in points):
        raise ValueError("a shape has no points, or points far outside the image")
    return points


def _draw_labelme_shape(
    canvas: Image.Image, shape_type: str, shape_fields: Any, value: int
) -> None:
    draw = ImageDraw.Draw(canvas)
    points = _parse_points(shape_fields["points"], canvas)
    xs, ys = zip(*points, strict=True)
    match shape_type:
        case "polygon" | "oriented_rectangle":
            draw.polygon(points, value, value)
        case "rectangle":
            draw.rectangle((min(xs), min(ys), max(xs), max(ys)), value, value)
        case "circle":
            draw.circle(points[0], math.dist(*points), value, value)
        case "point" | "points":
            for point in points:
                draw.circle(point, _LABELME_POINT_RADIUS, value, value)
        case "line" | "linestrip":
            draw.line(points, value, _LABELME_LINE_WIDTH, joint="curve")
        case "mask":
            with Image.open(
                io.BytesIO(base64.b64decode(shape_fields["mask"])), formats=["PNG"]
            ) as png:
                mask = np.asarray(png.convert("L")) > 0
            left, top = round(xs[0]), round(ys[0])
            if all(coordinate.is_integer() for coordinate in xs + ys):
                mask = mask[: int(ys[1]) - top + 1, : int(xs[1]) - left + 1]
            draw.bitmap((left, top), Image.fromarray(mask), value)
        case _:
            raise ValueError(f"the shape type {shape_type!r} is not supported")


def _draw_cvat_shape(canvas: Image.Image, shape_type: str, shape_fields: Any, value: int) -> None:
    """In CVAT's coordinates, the centre of the first pixel is at (0.5, 0.5)."""
    draw = ImageDraw.Draw(canvas)
    if shape_type == "mask":
        height, width = int(shape_fields["height"]), int(shape_fields["width"])
        run_lengths = [int(length) for length in shape_fields["rle"].split(",")]
        if sum(run_lengths) != height * width or height * width > 4 * math.prod(canvas.size):
            raise ValueError(f"a mask of {width}x{height} encodes {sum(run_lengths)} pixels")
        mask = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(height, width)
        draw.bitmap(
            (int(shape_fields["left"]), int(shape_fields["top"])), Image.fromarray(mask), value
        )
        return
    points = _parse_points(_get_cvat_vertices(shape_type, shape_fields), canvas)
    if shape_type == "polyline":
        draw.line(points, value, _CVAT_LINE_WIDTH, joint="curve")
    elif shape_type == "points":
        for point in points:
            draw.circle(point, _CVAT_POINT_RADIUS, value, value)
    else:
        draw.bitmap((0, 0), Image.fromarray(_fill_polygon(points, canvas.size[::-1])), value)


def _get_cvat_vertices(shape_type: str, shape_fields: Any) -> list[Any]:
    if shape_type in ("polygon", "polyline", "points"):
        return [point.split(",") for point in shape_fields["points"].split(";")]
    # Points are complex numbers x + iy here, so that a rotation is a product.
    if shape_type == "box":
        left, top, right, bottom = (
            float(shape_fields[key]) for key in ("xtl", "ytl", "xbr", "ybr")
        )
        centre = complex(left + right, top + bottom) / 2
        vertices = np.array([left, right, right, left]) + 1j * np.array([top, top, bottom, bottom])
    elif shape_type == "ellipse":
        centre = complex(float(shape_fields["cx"]), float(shape_fields["cy"]))
        angles = np.linspace(0, 2 * np.pi, 256, endpoint=False)
        vertices = centre + float(shape_fields["rx"]) * np.cos(angles)
        vertices += 1j * float(shape_fields["ry"]) * np.sin(angles)
    else:
        raise ValueError(f"the shape type {shape_type!r} is not supported")
    rotation = np.exp(1j * math.radians(float(shape_fields.get("rotation", 0))))
    return [(vertex.real, vertex.imag) for vertex in centre + (vertices - centre) * rotation]


def _fill_polygon(points: list[Point], size: Size) -> NDArray[np.bool_]:
    """Return the pixels whose centres are inside. Pillow would add the outline's pixels."""
    height, width = size
    start_x, start_y = np.array(points).T
    end_x, end_y = np.roll(start_x, -1), np.roll(start_y, -1)
    centre_y = np.arange(height)[:, None] + 0.5
    rows, edges = np.nonzero((start_y <= centre_y) != (end_y <= centre_y))
    fractions = (rows + 0.5 - start_y[edges]) / (end_y - start_y)[edges]
    crossing_x = start_x[edges] + fractions * (end_x - start_x)[edges]
    crossings = np.zeros((height, width + 1), np.uint8)
    np.bitwise_xor.at(crossings, (rows, np.ceil(crossing_x - 0.5).clip(0, width).astype(int)), 1)
    is_inside: NDArray[np.bool_] = np.bitwise_xor.accumulate(crossings, axis=1)[:, :width] == 1
    return is_inside

"""Open any supported source as `StoredViews`, decoding as little as possible."""

import functools
import math
import os
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from lfzoo.errors import LFZooTypeError, LFZooValueError, format_truncated_list
from lfzoo.io import images, packed
from lfzoo.io.arrangement import infer_grid
from lfzoo.io.arrays import ARRAY_SUFFIXES, ArrayViews, infer_axes, open_array_file, wrap_array
from lfzoo.io.file_filters import (
    FILE_SUFFIXES,
    classify_entries,
    find_view_series,
    is_raw_capture,
    list_visible_entries,
)
from lfzoo.io.filename_patterns import (
    Layout,
    check_stated_grid,
    create_sequential_layout,
    get_number_template,
    has_rows_and_columns,
    parse_directions,
    parse_layout,
)
from lfzoo.io.files import File, check_exists, translate_read_errors
from lfzoo.io.images import IMAGE_SUFFIXES, ImageSource
from lfzoo.io.lazy_views import LazyView, StoredViews
from lfzoo.io.limits import MAX_VIEW_COUNT, check_size
from lfzoo.ops.parallax import are_unrelated
from lfzoo.ops.rigs import Grid

_ILLUM_GRID_LENGTHS = (14, 15)
_MULTI_FRAME_SUFFIXES = (".gif", ".apng", ".mpo", ".tif", ".tiff")
_MAX_DIRECTORY_DEPTH = 8


def _create_views(
    origin: object, view_count: int, size: tuple[int, int], load_view: Callable[[int], NDArray[Any]]
) -> list[LazyView]:
    """Return the views of one file or array."""
    return [
        LazyView(
            origin, functools.partial(load_view, i), lambda: size, i if view_count > 1 else None
        )
        for i in range(view_count)
    ]


def _create_file_view(file: File) -> LazyView:
    return LazyView(
        file, lambda: images.decode_image(file), lambda: images.read_image_header(file).size
    )


def _find_eslf_grid(
    origin: object, size: tuple[int, int], load_image: Callable[[], NDArray[Any]]
) -> Grid | None:
    height, width = size
    length = _ILLUM_GRID_LENGTHS[0]
    check_size((length, length), (math.ceil(height / length), math.ceil(width / length)), origin)
    grid = packed.detect_lenslet_grid(load_image())
    if grid and grid[0] == grid[1]:
        return grid
    return next(((n, n) for n in _ILLUM_GRID_LENGTHS if height % n == width % n == 0), None)


def _open_single_image(
    origin: object,
    name: str,
    size: tuple[int, int],
    load_image: Callable[[], NDArray[Any]],
    grid: Grid | None,
    has_alpha: bool = False,
) -> StoredViews:
    """Open a photo, a quilt, a mosaic or a lenslet image."""
    height, width = size
    load_once = functools.cache(load_image)
    quilt_grid = packed.parse_quilt_grid(name)
    if quilt_grid and grid != (1, 1):
        view_count = math.prod(quilt_grid)
        view_size = (height // quilt_grid[0], width // quilt_grid[1])
        check_size(quilt_grid, view_size, origin)
        views = _create_views(
            origin,
            view_count,
            view_size,
            lambda i: packed.get_quilt_view(load_once(), quilt_grid, i),
        )
        layout = create_sequential_layout(view_count, (1, view_count), origin)
        return StoredViews(origin, views, layout, "quilt")
    if grid is None and packed.is_eslf(name, size, has_alpha):
        grid = _find_eslf_grid(origin, size, load_once)
    if grid is None:
        check_size((1, 1), size, origin)
        if packing := packed.detect_packing(load_once()):
            packing_name, (row_count, column_count) = packing
            raise LFZooValueError(
                f"{origin} looks like a {packing_name} of {row_count}x{column_count} views, not "
                f"like one photo; pass grid={packing[1]} or --grid {row_count}x{column_count}, or "
                "1x1 if it is a photo"
            )
    return _split_image(origin, size, load_once, grid or (1, 1))


def _split_image(
    origin: object, size: tuple[int, int], load_image: Callable[[], NDArray[Any]], grid: Grid
) -> StoredViews:
    height, width = size
    row_count, column_count = grid
    if height % row_count or width % column_count:
        raise LFZooValueError(
            f"{origin} is {width}x{height} pixels, which does not divide into {row_count} rows and "
            f"{column_count} columns of views; check the grid"
        )
    view_size = (height // row_count, width // column_count)
    check_size(grid, view_size, origin)

    @functools.cache
    def detect_layout_name() -> str:
        if grid == (1, 1):
            return "photo"
        return "mosaic" if packed.is_mosaic(load_image(), grid) else "lenslet image"

    @functools.cache
    def split_views() -> NDArray[Any]:
        if detect_layout_name() == "lenslet image":
            return packed.split_lenslets(load_image(), grid)
        return packed.split_mosaic(load_image(), grid)

    views = _create_views(
        origin, math.prod(grid), view_size, lambda i: split_views()[divmod(i, column_count)]
    )
    layout = create_sequential_layout(len(views), grid, origin)
    return StoredViews(origin, views, layout, detect_layout_name)


def _open_image_file(file: ImageSource, grid: Grid | None) -> StoredViews:
    size, frame_indices, has_alpha, is_animation = images.read_image_header(file)

    @functools.cache
    def decode_animation() -> list[NDArray[Any]]:
        with images.open_image(file) as image:
            return images.decode_frames(image, frame_indices, file)

    def load_frame(index: int) -> NDArray[Any]:
        if is_animation:
            return decode_animation()[index]
        return images.decode_image(file, frame_indices[index])

    if len(frame_indices) == 1:
        name = PurePath(file.name).name
        return _open_single_image(file, name, size, lambda: load_frame(0), grid, has_alpha)
    views = _create_views(file, len(frame_indices), size, load_frame)
    layout = create_sequential_layout(len(views), grid, file)
    return StoredViews(file, views, layout, "multi-frame image")


def _open_pil_image(image: Image.Image, grid: Grid | None) -> StoredViews:
    if file := images.get_encoded_file(image):
        return _open_image_file(file, grid)
    origin = str(getattr(image, "filename", "") or "the image")
    with translate_read_errors(origin, "an open image"):
        frame_indices = images.list_view_frames(image) if image.tell() == 0 else []
        if len(frame_indices) > 1:
            frames = images.decode_frames(image, frame_indices, origin)
            stack = np.stack(np.broadcast_arrays(*frames))
            return _open_array(origin, wrap_array(stack, None, origin), grid)
        pixels = images.restore_low_bytes(images.convert_to_array(image), Path(origin))
    size = (pixels.shape[0], pixels.shape[1])
    has_alpha = image.mode == "RGBA"
    return _open_single_image(origin, PurePath(origin).name, size, lambda: pixels, grid, has_alpha)


def _open_array(origin: object, array: ArrayViews, grid: Grid | None) -> StoredViews:
    if not array.leading_shape:
        return _open_single_image(origin, "", array.size, lambda: array.load_view(()), grid)
    indices = list(np.ndindex(*array.leading_shape))
    views = _create_views(origin, len(indices), array.size, lambda i: array.load_view(indices[i]))
    array_grid = grid
    if len(array.leading_shape) == 2:
        array_grid = (array.leading_shape[0], array.leading_shape[1])
        check_stated_grid(grid, array_grid, origin)
    layout = create_sequential_layout(len(views), array_grid, origin)
    if array_grid and not grid:
        layout = replace(layout, basis="shape")
    return StoredViews(origin, views, layout, "array")


def _is_image_path(source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    return str(os.fspath(source)).lower().endswith(IMAGE_SUFFIXES)


def _is_single_image(source: object) -> bool:
    """Return whether `source` is an image file, a PIL image or an array of one image."""
    if isinstance(source, np.ndarray | Tensor):
        return infer_axes(source.shape) in ("hw", "hwc", "chw")
    return isinstance(source, Image.Image) or _is_image_path(source)


def _get_file_name(image: Any) -> str:
    """Return the name of an image's file, or "" if it has none."""
    if isinstance(image, zipfile.Path):
        return image.name
    path = image if isinstance(image, str | os.PathLike) else getattr(image, "filename", "")
    return PurePath(os.fsdecode(path or "")).name


def _create_list_view(image: Any, origin: str) -> LazyView:
    """Return a view for a file or for an image in memory."""
    if isinstance(image, zipfile.Path):
        return _create_file_view(image)
    if _is_image_path(image):
        return _create_file_view(Path(image).expanduser())
    return replace(open_views(image, (1, 1)).views[0], origin=origin, index=None)


def _has_several_frames(image: Any) -> bool:
    if isinstance(image, Image.Image):
        return image.tell() == 0 and len(images.list_view_frames(image)) > 1
    if not _get_file_name(image).lower().endswith(_MULTI_FRAME_SUFFIXES):
        return False
    file = image if isinstance(image, zipfile.Path) else Path(image).expanduser()
    return len(images.read_image_header(file).frame_indices) > 1


def are_separate_scenes(image_list: Sequence[Any], grid: Grid | None) -> bool:
    """Return whether each image is a complete scene: a packed light field, or a stated photo.

    Args:
        image_list: Image files or images in memory. Only the first is opened.
        grid: The stated grid, if any.
    """
    names = [_get_file_name(image) for image in image_list]
    if grid == (1, 1) or packed.parse_quilt_grid(names[0]):
        return True
    if PurePath(names[0]).stem.lower().endswith("eslf") or _has_several_frames(image_list[0]):
        return True
    if grid is None or has_rows_and_columns(names):
        return False
    first_view = _create_list_view(image_list[0], "the first image")
    height, width = first_view.read_size()
    if height % grid[0] or width % grid[1]:
        return False
    can_be_views = 0.4 < len(image_list) / math.prod(grid) <= 1
    pixels = first_view.load_pixels()
    return packed.contains_grid(pixels, grid, accept_weak_evidence=not can_be_views)


def _open_view_files(
    directory: File, files: Sequence[File], grid: Grid | None
) -> StoredViews | None:
    names = [file.name for file in files]
    if not has_rows_and_columns(names) and are_separate_scenes(files, grid):
        raise LFZooValueError(
            f"{directory} contains {len(files)} scenes ({format_truncated_list(names, 3)}), not "
            "the views of one; pass one of the files, or pass the directory to `lfzoo segment`"
        )
    layout = parse_layout(directory, names, grid)
    if layout is None:
        return None
    views = [_create_file_view(file) for file in files]
    name = "directory of views" if isinstance(directory, Path) else "zip archive of views"
    return StoredViews(directory, views, layout, name, directory)


def _open_directory(directory: File, grid: Grid | None, depth: int = 0) -> StoredViews:
    entries = list_visible_entries(directory)
    all_series = find_view_series(entries)
    if len(all_series) > 1:
        raise LFZooValueError(
            f"{directory} contains several series of views "
            f"({format_truncated_list(series[0].name for series in all_series)}); move each to a "
            "separate directory, or pass the paths of one as a list"
        )
    stored_views = _open_view_files(directory, all_series[0], grid) if all_series else None
    if stored_views:
        return stored_views
    scenes, _ = classify_entries(entries)
    # Next to a directory of views or an array, an image is a preview, unless it is an ESLF.
    non_images = [entry for entry in scenes if not entry.name.lower().endswith(IMAGE_SUFFIXES)]
    decoded = [entry for entry in non_images if not is_raw_capture(entry)]
    decoded += [entry for entry in scenes if packed.is_eslf(entry.name) and entry not in non_images]
    candidates = decoded or non_images or scenes
    if len(candidates) == 1 and depth < _MAX_DIRECTORY_DEPTH:
        if candidates[0].is_dir():
            return _open_directory(candidates[0], grid, depth + 1)
        return _open_file(candidates[0], grid)
    contents = format_truncated_list(entry.name for entry in entries) or "nothing"
    raise LFZooValueError(
        f"{directory} contains {contents}, but no views named like 5_5.png or input_Cam040.png; "
        "pass the directory or the file of one light field"
        + (", after extracting the archive" if isinstance(directory, zipfile.Path) else "")
    )


def _open_file(file: File, grid: Grid | None) -> StoredViews:
    suffix = PurePath(file.name).suffix.lower()
    if isinstance(file, Path):
        check_exists(file)
    if is_raw_capture(file):
        raise LFZooValueError(
            f"{file} is a raw Lytro capture; decode it into views first, with PlenoptiCam or the "
            "MATLAB Light Field Toolbox"
        )
    if suffix == ".zip" and isinstance(file, Path):
        with translate_read_errors(file, "a zip archive"):
            root = zipfile.Path(file)
        return _open_directory(root, grid)
    if suffix in ARRAY_SUFFIXES:
        return _open_array(file, open_array_file(file, grid), grid)
    if suffix in IMAGE_SUFFIXES:
        return _open_image_file(file, grid)
    raise LFZooValueError(
        f"{file} has an unsupported file type; expected a directory of views or one of "
        f"{', '.join(FILE_SUFFIXES)}"
    )


def _parse_list_layout(origin: str, image_list: Sequence[Any], grid: Grid | None) -> Layout | None:
    """Return the layout that the file names state, or None if the list's order applies."""
    names = [_get_file_name(image) for image in image_list]
    if len(names) < 2 or not all(name.lower().endswith(IMAGE_SUFFIXES) for name in names):
        return None
    is_sequence = len(set(map(get_number_template, names))) == 1 and not has_rows_and_columns(names)
    # Sequence numbers override the list's order only if that is the order of `sorted`.
    return None if is_sequence and names != sorted(names) else parse_layout(origin, names, grid)


def _open_list(image_list: Sequence[Any], grid: Grid | None) -> StoredViews:
    origin = "the list of views"
    layout: Layout | None
    if any(isinstance(row, list | tuple) for row in image_list):
        if len({len(row) if isinstance(row, list | tuple) else -1 for row in image_list}) > 1:
            raise LFZooValueError(f"{origin} must have rows of equal length, with None for no view")
        list_grid = (len(image_list), len(image_list[0]))
        check_stated_grid(grid, list_grid, origin)
        positions = [(u, v) for u, v in np.ndindex(list_grid) if image_list[u][v] is not None]
        layout = Layout(positions, list_grid)
        image_list = [image_list[u][v] for u, v in positions]
    else:
        layout = _parse_list_layout(origin, image_list, grid)
    if not image_list:
        raise LFZooValueError(f"{origin} is empty")
    views = [_create_list_view(image, f"{origin}, view {i}") for i, image in enumerate(image_list)]
    layout = layout or create_sequential_layout(len(views), grid, origin)
    return StoredViews(origin, views, layout, "list of views")


def has_multiple_scenes(source: Any, grid: Grid | None = None) -> bool:
    """Return whether iterating over a source yields separate scenes, and not the views of one.

    Image files and images in memory follow the same rules. They are the views of one scene if
    their names or `grid` state so, or else if the first two show the same scene.

    Args:
        source: Anything that `predict` accepts. Only a list, a tuple or a stack `[N, C, H, W]` or
            `[N, H, W, C]` can contain several scenes.
        grid: The stated grid, if any.
    """
    grid = validate_grid(grid)
    if isinstance(source, np.ndarray | Tensor):
        if infer_axes(source.shape, grid) not in ("nhwc", "nchw") or len(source) < 2:
            return False
    elif not isinstance(source, list | tuple):
        return False
    elif source and all(isinstance(row, list | tuple) for row in source):
        return not all(image is None or _is_single_image(image) for row in source for image in row)
    elif len(source) < 2 or not all(map(_is_single_image, source)):
        return True
    image_list = list(source)
    if are_separate_scenes(image_list, grid):
        return True
    names = [_get_file_name(image) for image in image_list]
    if grid or has_rows_and_columns(names) or parse_directions(names):
        return False
    first, second = (open_views(image, (1, 1)).decode_probes([(0, 0)]) for image in image_list[:2])
    return first.shape != second.shape or are_unrelated(torch.cat([first, second]))


def validate_grid(grid: Any) -> Grid | None:
    """Return the `grid` option as two integers.

    Args:
        grid: A row count and a column count, or None.
    """
    valid_counts = range(1, MAX_VIEW_COUNT + 1)
    match grid.tolist() if isinstance(grid, np.ndarray | Tensor) else grid:
        case None:
            return None
        case [rows, columns] if rows in valid_counts and columns in valid_counts:
            if rows * columns <= MAX_VIEW_COUNT:
                return int(rows), int(columns)
    raise LFZooValueError(
        f"grid must be (rows, columns) with 1 to {MAX_VIEW_COUNT:,} views, got grid={grid!r}"
    )


def _open_source(source: object, grid: Grid | None) -> StoredViews:
    if isinstance(source, Image.Image):
        return _open_pil_image(source, grid)
    if isinstance(source, Tensor):
        source = (source.float() if source.dtype == torch.bfloat16 else source).numpy(force=True)
    if isinstance(source, np.ndarray):
        return _open_array("the array", wrap_array(source, grid, "the array"), grid)
    if isinstance(source, list | tuple):
        return _open_list(source, grid)
    if not isinstance(source, str | os.PathLike):
        raise LFZooTypeError(
            "expected a path, an array, a tensor, a PIL image or a list of views, "
            f"but got {type(source).__name__}"
        )
    path = Path(os.path.expanduser(source))
    return _open_directory(path, grid) if os.path.isdir(path) else _open_file(path, grid)


def open_views(source: object, grid: Grid | None = None) -> StoredViews:
    """Return the views of a source in their stored order, to be decoded on demand.

    Args:
        source: Anything that `read_light_field` accepts.
        grid: The stored rows and columns. Passing it avoids the decoding that infers them.
    """
    stored_views = _open_source(source, validate_grid(grid))
    infer_grid(stored_views)
    return stored_views

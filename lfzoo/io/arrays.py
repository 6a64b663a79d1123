"""Light fields as arrays: in memory, and in .npy, .npz, .h5 and .mat files."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray

from lfzoo.errors import LFZooValueError, format_truncated_list, require_extra
from lfzoo.io.files import File, translate_read_errors
from lfzoo.io.limits import check_size
from lfzoo.io.packed import detect_mosaic_grid, split_mosaic
from lfzoo.ops.image import resize
from lfzoo.ops.rigs import Grid

ARRAY_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".mat")

_AXIS_ORDERS = {
    2: ["hw"],
    3: ["hwc", "chw", "nhw"],
    4: ["nhwc", "nchw", "uvhw"],
    5: ["uvhwc", "uvchw"],
}
_MATLAB_NUMERIC_CLASSES = ("double", "single", "int", "uint")
_MIN_IMAGE_SIDE_LENGTH = 16
_LUMA_KEY = "Hr_SAI_y"
_CHROMA_KEY = "Sr_SAI_cbcr"


@dataclass(frozen=True)
class ArrayViews:
    """The views in an array, which are read one at a time if the format allows it."""

    leading_shape: tuple[int, ...]
    """The axes that index views: two for a grid, one for a stack, none for a single image."""
    size: tuple[int, int]
    load_view: Callable[[tuple[int, ...]], NDArray[Any]]
    """Maps an index into `leading_shape` to `[H, W, C]`."""


def infer_axes(shape: Sequence[int], grid: Grid | None = None) -> str | None:
    """Name the axes of an array: `u` and `v` of a grid, `n` of a stack, `h`, `w` and `c`.

    Args:
        shape: The array's shape.
        grid: The stated grid, which resolves `[U, 3, H, W]`.

    Returns:
        One letter for each axis, or None if the shape is not that of an image or a light field.
    """

    def is_plausible(axis_order: str) -> bool:
        sizes = dict(zip(axis_order, shape, strict=True))
        view_count = sizes.get("u", 1) * sizes.get("v", 1)
        has_image_axes_first = view_count > max(sizes["h"] * sizes["w"], 32**2)
        return sizes.get("c", 1) in (1, 3, 4) and not has_image_axes_first

    def rank_order(axis_order: str) -> tuple[bool, bool]:
        """[3, 3, H, W] is a grey grid, and [9, 3, H, W] a colour stack, unless `grid` differs."""
        is_grid = axis_order == "uvhw" and tuple(shape[:2]) == (grid or (shape[1], shape[1]))
        is_rgb = "c" in axis_order and shape[axis_order.index("c")] == 3
        return is_grid and shape[3] > 4, is_rgb

    return max(filter(is_plausible, _AXIS_ORDERS.get(len(shape), [])), key=rank_order, default=None)


def _create_views(
    shape: Sequence[int],
    dtype: np.dtype[Any],
    read_view: Callable[[tuple[int, ...]], NDArray[Any]],
    grid: Grid | None,
    origin: object,
    decoded_count: int | None = 1,
) -> ArrayViews:
    if dtype.kind not in "fiu":
        raise LFZooValueError(f"{origin}: expected uint8, uint16 or float pixels, got {dtype}")
    axes = infer_axes(shape, grid)
    if axes is None:
        raise LFZooValueError(
            f"{origin}: expected one light field, [U, V, H, W, C] or [U, V, C, H, W] with 1, 3 or "
            f"4 channels, [U, V, H, W], a stack [N, H, W, C] or one image, but got shape "
            f"{list(shape)}; move the axes into one of these orders"
        )
    leading_shape = tuple(size for axis, size in zip(axes, shape, strict=True) if axis in "uvn")
    size = shape[axes.index("h")], shape[axes.index("w")]
    if leading_shape:  # a single image may be a packed grid, and is checked once that is known
        row_count, column_count = (1, *leading_shape)[-2:]
        check_size((row_count, column_count), size, origin, decoded_count)

    def load_view(index: tuple[int, ...]) -> NDArray[Any]:
        view = read_view(index)
        return np.moveaxis(view, 0, -1) if axes.endswith("chw") else np.atleast_3d(view)

    return ArrayViews(leading_shape, size, load_view)


def wrap_array(array: NDArray[Any], grid: Grid | None, origin: object) -> ArrayViews:
    """Return the views of an array in memory, without a copy.

    Args:
        array: Any shape that `infer_axes` accepts.
        grid: The stated grid, if any.
        origin: The file or description that an error names.
    """
    return _create_views(array.shape, array.dtype, array.__getitem__, grid, origin)


def _create_cached_views(
    shape: Sequence[int],
    dtype: np.dtype[Any],
    read_array: Callable[[], NDArray[Any]],
    grid: Grid | None,
    file: File,
) -> ArrayViews:
    """Return the views of a format that can only be read in full."""
    read_once = functools.cache(read_array)
    return _create_views(shape, dtype, lambda index: read_once()[index], grid, file, None)


def _select_variable(variable_shapes: Mapping[str, Sequence[int] | None], file: File) -> str:
    """Return the variable named LF, or else the only one that can be a light field or an image.

    The shape of a variable that is not a numeric array is None.
    """
    shapes = {name: shape for name, shape in variable_shapes.items() if shape is not None}
    images = [
        name
        for name, shape in shapes.items()
        if sum(length >= _MIN_IMAGE_SIDE_LENGTH for length in shape) >= 2
    ]
    candidates = (
        [name for name in variable_shapes if name.lower() == "lf"]
        or [name for name in images if len(shapes[name]) >= 4]
        or images
        or list(variable_shapes)
    )
    if len(candidates) != 1:
        raise LFZooValueError(
            f"{file}: expected one light field, got {format_truncated_list(candidates) or 'none'}; "
            "save the light field under the name LF"
        )
    if candidates[0] not in shapes:
        raise LFZooValueError(
            f"{file}: {candidates[0]} is not a dense numeric array stored in this file; "
            "save the views as one array [U, V, H, W, C] named LF"
        )
    return candidates[0]


@contextmanager
def _open_stream(file: File) -> Iterator[IO[bytes]]:
    expected_format = f"a numeric {PurePath(file.name).suffix} array"
    with translate_read_errors(file, expected_format), file.open("rb") as stream:
        yield stream


def _read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    return shape, dtype


def _open_npy(file: File, grid: Grid | None) -> ArrayViews:
    if isinstance(file, Path):
        with translate_read_errors(file, "a numeric .npy array"):
            return wrap_array(np.lib.format.open_memmap(file, mode="r"), grid, file)
    with _open_stream(file) as stream:
        shape, dtype = _read_npy_header(stream)

    def read_array() -> NDArray[Any]:
        with _open_stream(file) as stream:
            return np.lib.format.read_array(stream)

    return _create_cached_views(shape, dtype, read_array, grid, file)


def _open_npz(file: File, grid: Grid | None) -> ArrayViews:
    with _open_stream(file) as stream, np.load(stream) as archive:
        headers = {key: _read_npy_header(archive.zip.open(f"{key}.npy")) for key in archive.files}
    shapes = {k: shape if dtype.kind in "fiu" else None for k, (shape, dtype) in headers.items()}
    key = _select_variable(shapes, file)

    def read_array() -> NDArray[Any]:
        with _open_stream(file) as stream, np.load(stream) as archive:
            return archive[key]

    return _create_cached_views(*headers[key], read_array, grid, file)


@contextmanager
def _open_hdf5_store(file: File) -> Iterator[Any]:
    with require_extra("formats"):
        import h5py
    with _open_stream(file) as stream, h5py.File(stream) as store:
        yield store


def _get_dataset_shape(hdf5_store: Any, key: str) -> tuple[int, ...] | None:
    """Return the shape of a numeric dataset, or None for anything else, links to files included."""
    import h5py

    if not isinstance(hdf5_store.get(key, getlink=True), h5py.HardLink):
        return None
    dataset = hdf5_store[key]
    if not isinstance(dataset, h5py.Dataset) or dataset.is_virtual or dataset.external:
        return None
    return dataset.shape if dataset.dtype.kind in "fiu" else None


def _open_basiclfsr(hdf5_store: Any, file: File, grid: Grid | None) -> ArrayViews:
    """BasicLFSR stores a luma mosaic, and in test files a chroma mosaic, with reversed axes."""
    keys = [key for key in (_LUMA_KEY, _CHROMA_KEY) if key in hdf5_store]
    for key in keys:
        _select_variable({key: _get_dataset_shape(hdf5_store, key)}, file)
        *channel_shape, width, height = hdf5_store[key].shape
        check_size((1, math.prod(channel_shape)), (1, 1), file)
        check_size((4, 4), (height // 4, width // 4), file)
    mosaic = hdf5_store[_LUMA_KEY][()].T[..., None]
    grid = grid or detect_mosaic_grid(mosaic, max_ratio=0.8)
    if grid is None or mosaic.shape[0] % grid[0] or mosaic.shape[1] % grid[1]:
        raise LFZooValueError(
            f"{file} contains a mosaic of {mosaic.shape[1]}x{mosaic.shape[0]} pixels; "
            "pass its grid, as in grid=(5, 5) or --grid 5x5"
        )
    luma = split_mosaic(mosaic, grid)
    if _CHROMA_KEY not in keys:
        return wrap_array(luma, grid, file)
    chroma = split_mosaic(hdf5_store[_CHROMA_KEY][()].T, grid)
    size = (luma.shape[2], luma.shape[3])

    def load_view(index: tuple[int, ...]) -> NDArray[Any]:
        view_chroma = torch.from_numpy(chroma[index].astype(np.float32)).permute(2, 0, 1)
        blue, red = resize(view_chroma[None], size)[0].numpy() - 128 / 255
        grey = (luma[index][..., 0] - 16 / 255) * (255 / 219)  # BT.601, as MATLAB's rgb2ycbcr
        rgb = [grey + 1.596 * red, grey - 0.392 * blue - 0.813 * red, grey + 2.017 * blue]
        return np.stack(rgb, -1).clip(0, 1)

    return ArrayViews(grid, size, load_view)


def _open_hdf5(file: File, grid: Grid | None) -> ArrayViews:
    with _open_hdf5_store(file) as store:
        if _LUMA_KEY in store:
            return _open_basiclfsr(store, file, grid)
        keys = [key for key in store if not key.startswith("#")]  # MATLAB's internal groups
        key = _select_variable({key: _get_dataset_shape(store, key) for key in keys}, file)
        shape, dtype = store[key].shape, store[key].dtype

    def read_view(index: tuple[int, ...]) -> NDArray[Any]:
        with _open_hdf5_store(file) as store:
            return store[key][index]

    # MATLAB reverses the axes, in .h5 files too.
    ends_with_grid = len(shape) >= 4 and min(shape[-4:-2]) > max(*shape[-2:], 17)
    if file.name.lower().endswith(".mat") or (ends_with_grid and math.prod(shape[:-4]) <= 4):
        return _create_cached_views(shape[::-1], dtype, lambda: read_view(()).T, grid, file)
    return _create_views(shape, dtype, read_view, grid, file)


def _open_matlab(file: File, grid: Grid | None) -> ArrayViews:
    with require_extra("formats"):
        import scipy.io

    with _open_stream(file) as stream:
        is_hdf5 = stream.read(4) == b"\x89HDF"  # without MATLAB's header, as Octave writes it
        stream.seek(0)
        is_hdf5 = is_hdf5 or scipy.io.matlab.matfile_version(stream)[0] == 2
        variables = [] if is_hdf5 else scipy.io.whosmat(stream)
    if is_hdf5:
        return _open_hdf5(file, grid)
    shapes: dict[str, Any] = {
        name: shape if matlab_class.startswith(_MATLAB_NUMERIC_CLASSES) else None
        for name, shape, matlab_class in variables
    }
    key = _select_variable(shapes, file)

    def read_array() -> NDArray[Any]:
        with _open_stream(file) as stream:
            return scipy.io.loadmat(stream, variable_names=[key])[key]

    return _create_cached_views(shapes[key], np.dtype(float), read_array, grid, file)


def open_array_file(file: File, grid: Grid | None) -> ArrayViews:
    """Read the header of an array file, and return its views.

    Args:
        file: A file whose suffix is one of `ARRAY_SUFFIXES`.
        grid: The stated grid, if any.
    """
    openers = {".npy": _open_npy, ".npz": _open_npz, ".mat": _open_matlab}
    return openers.get(PurePath(file.name).suffix.lower(), _open_hdf5)(file, grid)

"""Read disparity maps from files."""

import os
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from lfzoo.errors import LFZooValueError
from lfzoo.io.files import File, translate_read_errors
from lfzoo.io.limits import check_size

DISPARITY_SUFFIXES = (".npy", ".pfm", ".tif", ".tiff")


def _decode_map(file: File, suffix: str) -> NDArray[Any]:
    with translate_read_errors(file, f"a {suffix} disparity map"), file.open("rb") as stream:
        if suffix == ".npy":
            return np.lib.format.read_array(stream, allow_pickle=False)
        if suffix == ".pfm":
            with Image.open(stream, formats=["PPM"]) as image:
                check_size((1, 1), (image.height, image.width), file)
                return np.asarray(image)
        import tifffile

        with tifffile.TiffFile(stream, name=file.name) as tiff:
            page = tiff.pages.first
            check_size((1, 1), (page.imagelength, page.imagewidth), file)
            return tiff.asarray()


def read_disparity(file: str | os.PathLike[str] | File) -> Tensor:
    """Read a disparity map, in pixels per view step.

    Args:
        file: A `.npy` array, a single-channel PFM file or a float TIFF file. Integer images are
            rejected, since they do not store their scale.

    Returns:
        float32 `[H, W]`, top row first. NaN and infinity are returned as stored.
    """
    if not isinstance(file, File):
        file = Path(os.path.expanduser(file))
    suffix = PurePath(file.name).suffix.lower()
    hint = "decode it to floats in pixels per view step, and pass the array or a .npy file"
    if suffix not in DISPARITY_SUFFIXES:
        raise LFZooValueError(
            f"{file}: expected a disparity file ending in {', '.join(DISPARITY_SUFFIXES)}; {hint}"
        )
    stored = _decode_map(file, suffix)
    if stored.dtype.kind not in ("fiu" if suffix == ".npy" else "f"):
        raise LFZooValueError(f"{file} has {stored.dtype} values of unknown scale; {hint}")
    disparity = stored if stored.ndim == 2 else stored.squeeze()
    if disparity.ndim != 2:
        raise LFZooValueError(
            f"{file}: expected a disparity map of shape [H, W], got {list(stored.shape)}"
        )
    return torch.from_numpy(disparity.astype(np.float32))

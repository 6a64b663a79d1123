"""Small light fields with known geometry, and encoders for their files."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile
import torch
import torch.nn.functional as F
from helpers import create_plane, to_pil_image


def create_two_planes(size=(96, 128), grid=(5, 5), far_disparity=-1, near_disparity=1, seed=0):
    """Return a textured square in front of a textured wall, uint8 [U, V, 3, H, W]."""
    lf = create_plane(far_disparity, size, grid, seed).clone()
    foreground = create_plane(near_disparity, size, grid, seed + 1)
    for u, v in np.ndindex(*grid):
        top = size[0] // 4 - near_disparity * (u - grid[0] // 2)
        left = size[1] // 4 - near_disparity * (v - grid[1] // 2)
        square = (u, v, ..., slice(top, top + size[0] // 2), slice(left, left + size[1] // 2))
        lf[square] = foreground[square]
    return lf


def shift_views(lf, view_shifts):
    """Translate each view by `view_shifts` [U, V, 2], which are (x, y) in pixels."""
    views = lf.flatten(0, 1).float()
    transforms = torch.eye(2, 3).repeat(len(views), 1, 1)
    transforms[..., 2] = 2 * view_shifts.flatten(0, 1) / torch.tensor(lf.shape[:-3:-1])
    coordinates = F.affine_grid(transforms, views.shape, align_corners=False)
    shifted = F.grid_sample(views, coordinates, padding_mode="reflection", align_corners=False)
    return shifted.round().byte().unflatten(0, lf.shape[:2])


def misalign_views(lf, max_shift, seed):
    """Translate each view by a random calibration error of at most `max_shift` pixels."""
    noise = torch.rand(*lf.shape[:2], 2, generator=torch.Generator().manual_seed(seed))
    return shift_views(lf, (2 * noise - 1) * max_shift)


def to_channels_last(lf):
    return lf.movedim(-3, -1).numpy()


def to_grey(lf):
    return lf[..., 1:2, :, :].expand(lf.shape).clone(memory_format=torch.contiguous_format)


def pack_mosaic(lf):
    return to_pil_image(lf.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2))


def pack_lenslets(lf):
    return to_pil_image(lf.permute(2, 3, 0, 4, 1).flatten(3).flatten(1, 2))


def encode_png_header(width, height):
    """Return an RGB PNG that declares a size and contains no pixels."""

    def encode_chunk(chunk_type, chunk_data):
        body = chunk_type + chunk_data
        return struct.pack(">I", len(chunk_data)) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = ((b"IHDR", header), (b"IDAT", zlib.compress(b"")), (b"IEND", b""))
    return b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks)


def encode_png(pixels):
    return imagecodecs.png_encode(np.ascontiguousarray(pixels))


def encode_tiff(pixels, is_planar=False, **options):
    stream = io.BytesIO()
    if is_planar:
        pixels = np.moveaxis(pixels, -1, 0)
        options["planarconfig"] = "separate"
    tifffile.imwrite(stream, pixels, photometric="rgb", **options)
    return stream.getvalue()

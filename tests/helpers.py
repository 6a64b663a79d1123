import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import lfzoo
from lfzoo.ops.views import list_grid_offsets


def get_small_model_options(name):
    """Options that keep a model's structure, but make it fast."""
    if name.startswith(("cmnext", "oafuser")):
        return {"backbone": "mit_test", "width": 16, "short_side": None}
    backbone = (
        "test_vit" if "_vit" in name else "hrnet_w18_small" if "hr48" in name else "test_resnet"
    )
    if name.startswith("lfrsnet"):
        return {"backbone": backbone, "width": 4, "head_width": 8}
    return {"backbone": backbone, "width": 16}


def create_small_model(name, **options):
    return lfzoo.create_model(name, **{**get_small_model_options(name), **options})


def create_texture(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    octaves = [
        torch.rand(1, 3, max(2, size[0] // n), max(2, size[1] // n), generator=generator)
        for n in (3, 8, 20)
    ]
    return (
        sum(F.interpolate(o, size, mode="bicubic") for o in octaves)[0]
        .div(3)
        .sub(0.5)
        .mul(2)
        .add(0.5)
        .clamp(0, 1)
    )


def create_plane(disparity, size=(48, 64), grid=(9, 9), seed=0):
    """A textured plane at an integer disparity, made by slicing alone: uint8 [U, V, 3, H, W]."""
    margin = abs(disparity) * (max(grid) // 2)
    canvas = (create_texture((size[0] + 2 * margin, size[1] + 2 * margin), seed) * 255).byte()
    views = [
        canvas[:, margin + disparity * du :, margin + disparity * dv :][:, : size[0], : size[1]]
        for du, dv in list_grid_offsets(grid)
    ]
    return torch.stack(views).unflatten(0, grid)


def to_pil_image(view):
    return Image.fromarray(view.permute(1, 2, 0).numpy())


def write_views(directory, lf, name=lambda u, v: f"{u + 1}_{v + 1}.png"):
    directory.mkdir(parents=True, exist_ok=True)
    for u, v in np.ndindex(*lf.shape[:2]):
        to_pil_image(lf[u, v]).save(directory / name(u, v))
    return directory


def run_python(*arguments, **run_options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **run_options)


def open_hdf5_file(path, mode, **options):
    h5py = pytest.importorskip("h5py", reason="h5py has no wheel for Python 3.15")
    return h5py.File(path, mode, **options)

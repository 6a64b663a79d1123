"""Write 3D streets as a dataset in the layout of UrbanLF-Syn."""

import json
from pathlib import Path

import numpy as np
from torchvision.transforms.v2.functional import to_pil_image
from tqdm.auto import tqdm

from lfzoo.io.atomic import list_managed_files, write_directory
from lfzoo.io.limits import check_size
from lfzoo.ops.views import CENTRE, list_grid_offsets
from lfzoo.synthetic.raytraced.degrade import Degradation
from lfzoo.synthetic.raytraced.street import Street, create_street_rng
from lfzoo.synthetic.raytraced.textures import TextureSource
from lfzoo.version import __version__

_OFFSETS = list_grid_offsets((9, 9))
_STEMS = [f"{du + 5}_{dv + 5}" for du, dv in _OFFSETS]
_SETTINGS = "street.json"
_DISPARITY = "5_5_disparity.npy"
_FILES = {_SETTINGS, _DISPARITY, *(s + end for s in _STEMS for end in (".png", "_label.npy"))}


def write_streets(
    output_directory: Path,
    split: str,
    seeds: range,
    size: tuple[int, int] = (480, 640),
    texture_source: TextureSource | None = None,
    *,
    degrade: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """Render 9x9 streets to `output_directory/<split>/Image<seed + 1>`, skipping complete ones.

    Args:
        output_directory: The dataset's directory.
        split: `train`, `val` or `test`.
        seeds: The streets' seeds.
        size: A view's height and width.
        texture_source: Photographs for textures. By default all textures are procedural.
        degrade: Whether to apply a random camera's artefacts to each street.
        overwrite: Whether to replace files that lfzoo did not write.

    Returns:
        The scenes' directories.
    """
    check_size((9, 9), size, "a street")
    directories = []
    for seed in tqdm(seeds, f"{split} streets"):
        rng = create_street_rng(split, seed)
        degradation = Degradation.random(rng.spawn(1)[0]) if degrade else None
        settings = json.dumps(
            {
                "lfzoo": __version__,
                "split": split,
                "seed": seed,
                "size": size,
                "photos": texture_source and texture_source.checksum,
                "camera": degradation and vars(degradation),
            }
        )
        directory = output_directory.expanduser() / split / f"Image{seed + 1}"
        directories.append(directory)
        is_complete = list_managed_files(directory, "street") == _FILES
        if is_complete and (directory / _SETTINGS).read_text() == settings:
            continue
        with write_directory(directory, "street", names=_FILES, overwrite=overwrite) as staging:
            rendered = Street(split, seed, texture_source).render(_OFFSETS, size)
            pixels = rendered.pixels
            if degradation:
                pixels = degradation(pixels, _OFFSETS, seed)
            for stem, view, labels in zip(_STEMS, pixels, rendered.labels, strict=True):
                to_pil_image(view).save(staging / f"{stem}.png", compress_level=1)
                np.save(staging / f"{stem}_label.npy", labels.numpy() + 1)  # UrbanLF counts from 1
            np.save(staging / _DISPARITY, rendered.disparity[_OFFSETS.index(CENTRE)].numpy())
            (staging / _SETTINGS).write_text(settings)
    return directories

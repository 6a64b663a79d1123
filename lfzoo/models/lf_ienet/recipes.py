"""The training recipes of LF-IENet's released program, including its deviations from the paper."""

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from lfzoo.core.recipes import PAPERS_SGD, Poly, Recipe, register_recipe
from lfzoo.ops.views import Views


def _jitter_colours(view: Tensor, rng: np.random.Generator) -> Tensor:
    def adjust_contrast(pixels: Tensor) -> Tensor:
        # The authors' contrast only multiplies, which torchvision calls brightness.
        return TF.adjust_brightness(pixels, rng.uniform(0.5, 1.5))

    transforms = [
        lambda pixels: (pixels + rng.uniform(-32, 32)).clamp(0, 255).byte(),
        lambda pixels: TF.adjust_saturation(pixels, rng.uniform(0.5, 1.5)),
        lambda pixels: TF.adjust_hue(pixels, int(rng.integers(-18, 18)) / 180),
    ]
    transforms.insert(1 if rng.random() < 0.5 else 3, adjust_contrast)
    for transform in transforms:
        if rng.random() < 0.5:
            view = transform(view)
    return view


def recolour_each_view(views: Views, seed: int) -> Views:
    """Jitter the colours of each view independently.

    Args:
        views: One uint8 light field.
        seed: Seeds the jitter together with each view's offset, so that a view's colours do not
            depend on which other views were decoded.

    Returns:
        The jittered views.
    """
    jittered = [
        _jitter_colours(view, np.random.default_rng([seed, 2, du % 99, dv % 99]))
        for view, (du, dv) in zip(views.pixels[0], views.offsets, strict=True)
    ]
    return Views(torch.stack(jittered)[None], views.offsets)


_SYN_RECIPE = register_recipe(
    "lf_ienet_syn",
    Recipe(
        steps=80_000,
        batch_size=4,
        learning_rate=0.01,
        optimiser=PAPERS_SGD,
        schedule=Poly(final_rate=1e-5),
        clip=None,
        crop=480,
        fit_crop=False,
        augmentation={"scales": (0.5, 2.0), "flip_grid": False, "colour": recolour_each_view},
        choose_views="per_scene",
        precision="float32",
        protocol="authors",
        validate_every=2000,
    ),
)
register_recipe("lf_ienet_real", _SYN_RECIPE.changed(crop=432, batch_size=6))

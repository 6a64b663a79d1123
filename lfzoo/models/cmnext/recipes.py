"""The training recipes of CMNeXt and OAFuser: a short default, and their authors'."""

import numpy as np
from torchvision.transforms.v2 import functional as TF

from lfzoo.core.recipes import Epochs, Optimiser, Poly, Recipe, register_recipe
from lfzoo.models.cmnext.protocol import compute_working_size
from lfzoo.models.cmnext.segformer import SegFormer
from lfzoo.ops.views import CENTRE, Views


def _adapt_to_working_size(recipe: Recipe, model: SegFormer, scene_size: tuple[int, int]) -> Recipe:
    """Crop to the size at which `predict` runs, because `Scramble` depends on the size."""
    size = compute_working_size(scene_size, getattr(model, "short_side", None))
    augmentation = {"short_side": min(size), **recipe.augmentation}
    return recipe.changed(crop=size, fit_crop=False, augmentation=augmentation)


register_recipe(
    SegFormer.default_recipe,
    Recipe(
        batch_size=2,
        learning_rate=3e-4,
        optimiser=Optimiser(weight_decay=0.01, pretrained_share=0.2),
        augmentation={"scales": (0.9, 1.25)},
        adapt=_adapt_to_working_size,
    ),
)


def disturb_centre(views: Views, seed: int) -> Views:
    """Apply colour jitter and blur to the centre view, each with a probability of 0.2.

    Args:
        views: One light field.
        seed: Seeds the random choices.

    Returns:
        A copy of `views` in which only the centre view differs.
    """
    rng = np.random.default_rng([seed, 2])
    centre = views.centre
    if rng.random() < 0.2:
        for adjust in (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation):
            centre = adjust(centre, rng.uniform(0.5, 1.5))
    if rng.random() < 0.2:
        centre = TF.gaussian_blur(centre, [3, 3], [0.8, 0.8])
    pixels = views.pixels.clone()
    pixels[:, views.offsets.index(CENTRE)] = centre
    return Views(pixels, views.offsets)


_CMNEXT_RECIPE = register_recipe(
    "cmnext",
    Recipe(
        steps=Epochs(500),
        batch_size=8,
        learning_rate=6e-5,
        optimiser=Optimiser(weight_decay=0.01, pretrained_share=1.0),
        schedule=Poly(warm_up=10 / 500, warm_up_from=0.1, decay=491 / 500),
        clip=None,
        crop=(480, 640),
        fit_crop=False,
        augmentation={
            "short_side": 480,
            "scales": (0.5, 2.0),
            "flip_grid": False,
            "colour": disturb_centre,
            "mixed_crop": False,
            "pad_colour": (0, 0, 0),
        },
        sync_batch_norm=False,
        precision="float32",
        protocol="authors",
        validate_every=Epochs(1),
        validate_from=300 / 500,
    ),
)

register_recipe(
    "oafuser",
    _CMNEXT_RECIPE.changed(
        steps=Epochs(900, drop_last=False),
        batch_size=9,
        optimiser=Optimiser(
            weight_decay=0.01,
            pretrained_share=1.0,
            # The authors' parameter groups omit these, so they keep their initial values.
            fixed=tuple(f"*.transformer.{name}.weight" for name in ("query", "key", "value")),
        ),
        schedule=Poly(warm_up=10 / 900, warm_up_from=0.0),
        augmentation={
            "scales": (0.5, 1.75),
            "scale_step": 0.25,
            "colour": False,
            "mixed_crop": False,
            "pad_colour": (104, 116, 124),  # zero after normalisation
            "pad_centred": True,
        },
        sync_batch_norm=True,
        validate_every=Epochs(2, drop_last=False),
        validate_from=100 / 900,
    ),
)

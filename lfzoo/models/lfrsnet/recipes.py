"""LFRSNet's training recipes. The paper specifies only the optimiser, learning rate and flips."""

from lfzoo.core.recipes import PAPERS_SGD, Poly, Recipe, register_recipe

_SYN_RECIPE = register_recipe(
    "lfrsnet_syn",
    Recipe(
        steps=80_000,
        batch_size=2,
        learning_rate=0.01,
        optimiser=PAPERS_SGD,
        schedule=Poly(),
        clip=None,
        crop=480,
        fit_crop=False,
        augmentation={"scales": (0.5, 2.0), "flip_axes": (-2, -1), "colour": False},
        precision="float32",
        validate_every=2000,
    ),
)
register_recipe("lfrsnet_real", _SYN_RECIPE.changed(crop=432))

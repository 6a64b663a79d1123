"""How to fine-tune LF-Prism: on the cached features of its frozen layers."""

from typing import Any

from lfzoo.core.recipes import Epochs, Keep, Optimiser, Recipe, register_recipe
from lfzoo.layers.backbone import VitBackbone

_CROP_PATCHES = 16


def _adapt_recipe(recipe: Recipe, model: Any, size: tuple[int, int]) -> Recipe:
    patch_size = 16.0
    if isinstance(model.backbone, VitBackbone):
        patch_size = size[0] / model.backbone.get_patch_grid(*size)[0]
    recipe = recipe.changed(crop=round(_CROP_PATCHES * patch_size))
    if model.origin is None:
        return recipe
    if recipe.initialise_classes and model.supports_adapter:
        # The fitted adapter is a good start, which gradient steps only refine.
        return recipe.changed(
            steps=Epochs(30, at_least=100),
            learning_rate=3e-4,
            keep=Keep(frames=8, reuse=50, dropout={"features": 0.1}),
            validate_every=Epochs(10, at_least=50),
        )
    # New classifiers must converge before their gradients degrade the pretrained decoder.
    return recipe.changed(learning_rate=1e-3, optimiser=Optimiser(classifier_share=20))


register_recipe(
    "lf_prism",
    Recipe(
        steps=Epochs(30, at_least=300),
        class_weights="balanced",
        augmentation={"scales": (1.0, 1.25)},
        keep=Keep(frames=48, dropout={"features": 0.25}),
        adapt=_adapt_recipe,
    ),
)

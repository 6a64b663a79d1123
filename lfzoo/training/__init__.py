"""Fine-tuning and evaluation."""

from lfzoo.core.recipes import RECIPES, Epochs, Keep, Optimiser, Poly, Recipe, register_recipe
from lfzoo.evaluation.compare import compare
from lfzoo.evaluation.evaluate import evaluate
from lfzoo.evaluation.metrics import Confusion
from lfzoo.training.activation_checkpointing import Checkpointing
from lfzoo.training.repeats import cross_validate, train_seeds
from lfzoo.training.train import train

__all__ = [
    "RECIPES",
    "Checkpointing",
    "Confusion",
    "Epochs",
    "Keep",
    "Optimiser",
    "Poly",
    "Recipe",
    "compare",
    "cross_validate",
    "evaluate",
    "register_recipe",
    "train",
    "train_seeds",
]

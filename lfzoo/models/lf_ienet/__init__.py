"""LF-IENet and LF-IENet++."""

from lfzoo.models.lf_ienet import model, plus, recipes, weights

__all__ = ["model", "plus", "recipes", "weights"]

"""LF-Prism."""

from lfzoo.models.lf_prism import model, recipes, weights

__all__ = ["model", "recipes", "weights"]

"""LFRSNet."""

from lfzoo.models.lfrsnet import model, recipes, weights

__all__ = ["model", "recipes", "weights"]

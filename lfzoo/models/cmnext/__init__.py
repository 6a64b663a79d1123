"""CMNeXt, and OAFuser, which shares its layers."""

from lfzoo.models.cmnext import model, oafuser, recipes, weights

__all__ = ["model", "oafuser", "recipes", "weights"]

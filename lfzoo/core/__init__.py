"""What all families share: the base class, predict, protocols and the registries."""

from lfzoo.core.base import LightFieldModel
from lfzoo.core.outputs import Outputs, Request

__all__ = ["LightFieldModel", "Outputs", "Request"]

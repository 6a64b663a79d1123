"""The sources of weights, and their stored formats."""

from lfzoo.weights.checkpoints import Checkpoint, CheckpointFormat, register_checkpoint_format
from lfzoo.weights.parts import PretrainedPart
from lfzoo.weights.sources import DriveFile, HubFile, LocalFile, Source
from lfzoo.weights.tags import Citation, Tag

__all__ = [
    "Checkpoint",
    "CheckpointFormat",
    "Citation",
    "DriveFile",
    "HubFile",
    "LocalFile",
    "PretrainedPart",
    "Source",
    "Tag",
    "register_checkpoint_format",
]

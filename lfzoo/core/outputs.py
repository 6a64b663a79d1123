"""The request to one run of a network, and its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Request:
    """What a caller needs from `compute` besides the logits. A model may return more.

    Attributes:
        aux: Whether the auxiliary logits are needed.
        features: Whether the classifier's input is needed.
        passes: For a model with several `training_views`, the indices of the sets to run.
        choices: Replaces `passes` by the index of one set for each sample of the batch.
    """

    aux: bool = False
    features: bool = False
    passes: Sequence[int] = (0,)
    choices: Sequence[int] | None = None


@dataclass
class Outputs:
    """Maps of any resolution that cover the image.

    Attributes:
        logits: One `[B, C, h, w]` for each pass; most models have one.
        features: `[B, F, h, w]`, the classifier's input.
        aux: Logits `[B, C, h, w]` of the auxiliary heads, by name.
        disparity: `[B, h, w]`, in pixels of the input, if the network estimates it.
    """

    logits: list[Tensor]
    features: Tensor | None = None
    aux: dict[str, Tensor] = field(default_factory=dict)
    disparity: Tensor | None = None

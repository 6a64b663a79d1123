"""LF-IENet's two branches, and their inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo.layers.attention import Attention, to_tokens
from lfzoo.layers.blocks import create_channel_gate, create_projection
from lfzoo.models.lf_ienet.joins import Join
from lfzoo.models.lf_ienet.stacks import repeat_for_stacks


@dataclass
class CentreView:
    """The results for the centre view, which all stacks share.

    Attributes:
        features: The backbone's output.
        encoding: The implicit branch's projection of `features`.
        queries: The queries of both self-attention and cross-attention.
        self_attended: `encoding` plus the output of self-attention.
        disparity: `[B, 1, h, w]` at any resolution, in pixels of the input.
    """

    features: Tensor
    encoding: Tensor
    queries: Tensor
    self_attended: Tensor
    disparity: Tensor | None

    def sample_disparity(self, size: Sequence[int], batch_size: int) -> Tensor:
        """Return the disparity as `[batch_size, *size]`, resized by nearest neighbour."""
        assert self.disparity is not None
        return repeat_for_stacks(F.interpolate(self.disparity, tuple(size))[:, 0], batch_size)


@dataclass
class ReferenceView:
    """One reference view for each stack of a batch.

    Attributes:
        pixels: `[B, 3, H, W]`.
        offsets: `[B, 1, 2]`, each view's `(du, dv)`.
        features: The backbone's output.
    """

    pixels: Tensor
    offsets: Tensor
    features: Tensor


def _create_projections(
    reference_count: int, in_channels: int, out_channels: int, stride: int = 1
) -> nn.ModuleList:
    """Create one projection for each reference view of a stack: they share no weights."""
    return nn.ModuleList(
        create_projection(in_channels, out_channels, stride) for _ in range(reference_count)
    )


class ImplicitIntegration(nn.Module):
    """Self-attention within the centre view and cross-attention to the references (section 3.2)."""

    def __init__(self, in_channels: int, width: int, reference_count: int, stride: int) -> None:
        super().__init__()
        self.encoding = create_projection(in_channels, width, stride)
        self.query = create_projection(width, width // 2)
        self.key = create_projection(width, width // 2)
        self.value = create_projection(width, width)
        self.reference_encodings = _create_projections(reference_count, in_channels, width, stride)
        self.reference_keys = _create_projections(reference_count, width, width // 2)
        self.reference_values = _create_projections(reference_count, width, width)
        self.attention = Attention()
        self.join = Join(width, 2 if reference_count else 1)

    def apply_self_attention(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `encoding`, `queries` and `self_attended` of a `CentreView`."""
        encoding = self.encoding(features)
        queries = self.query(encoding)
        keys = to_tokens(self.key(encoding))
        values = to_tokens(self.value(encoding))
        return encoding, queries, encoding + self.attention(queries, keys, values)

    def project_references(self, references: list[ReferenceView]) -> tuple[Tensor, Tensor]:
        """Return the keys and the values of all references, each `[B, N, C]`."""
        keys, values = [], []
        for index, reference in enumerate(references):
            encoding = self.reference_encodings[index](reference.features)
            keys.append(to_tokens(self.reference_keys[index](encoding)))
            values.append(to_tokens(self.reference_values[index](encoding)))
        return torch.cat(keys, dim=1), torch.cat(values, dim=1)

    def forward(self, centre: CentreView, cross_attended: Tensor | None) -> Tensor:
        if cross_attended is None:
            return self.join(centre.self_attended)
        encoding = repeat_for_stacks(centre.encoding, cross_attended.shape[0])
        return self.join(centre.self_attended, cross_attended + encoding)


class ExplicitPropagation(nn.Module):
    """Gates and fuses the references' features once warped to the centre (section 3.3)."""

    def __init__(self, in_channels: int, width: int, reference_count: int) -> None:
        super().__init__()
        joined_width = reference_count * width
        self.reducers = _create_projections(reference_count, in_channels, width)
        self.gate = create_channel_gate(joined_width, max(1, joined_width // 16))
        self.fuse = create_projection(joined_width, width)

    def forward(self, aligned: list[Tensor]) -> Tensor:
        # Concatenating in channels-last order saves a separate copy for the memory format.
        joined = torch.cat([x.permute(0, 2, 3, 1) for x in aligned], dim=3).permute(0, 3, 1, 2)
        joined = joined.contiguous(memory_format=torch.channels_last)
        return self.fuse(joined * self.gate(joined.mean((2, 3), keepdim=True)))

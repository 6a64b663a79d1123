"""The layer that joins LF-IENet's feature maps, and its inference optimisation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo.layers.blocks import ConvNormAct, can_fold_norm, fold_norm
from lfzoo.layers.winograd import dispatch_conv3x3
from lfzoo.models.lf_ienet.stacks import repeat_for_stacks
from lfzoo.ops.image import resize


class Join(ConvNormAct):
    """Resizes feature maps to the size of the first, concatenates them and convolves the result."""

    def __init__(self, width: int, input_count: int) -> None:
        super().__init__(input_count * width, width, 3)

    def forward(self, *inputs: Tensor) -> Tensor:
        size = inputs[0].shape[2:]
        batch_size = max(x.shape[0] for x in inputs)
        resized = [repeat_for_stacks(resize(x, size), batch_size) for x in inputs]
        return super().forward(torch.cat(resized, dim=1))

    def for_inference(self) -> nn.Module:
        layers: list[Any] = list(self)
        conv, norm, *activations = layers
        if can_fold_norm(conv, norm) and conv.weight.shape[1:] == (2 * conv.out_channels, 3, 3):
            return _SplitJoin(fold_norm(conv, norm), nn.Sequential(*activations))
        return super().for_inference()


class _SplitJoin(nn.Module):
    """A `Join` of two maps that convolves each at its own resolution and batch size."""

    def __init__(self, conv: nn.Conv2d, activation: nn.Module) -> None:
        super().__init__()
        self.first_weight, self.second_weight = (
            nn.Parameter(weight.contiguous(memory_format=torch.channels_last))
            for weight in conv.weight.chunk(2, dim=1)
        )
        tap_weights = self.second_weight.permute(2, 3, 0, 1).flatten(0, 2)
        self.tap_weights = nn.Parameter(tap_weights[..., None, None])
        self.bias = conv.bias
        self.activation = activation

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        x = dispatch_conv3x3(x, self.first_weight, self.bias)
        if y.shape[2:] == x.shape[2:]:
            y = dispatch_conv3x3(y, self.second_weight)
        else:
            y = self._upsample_and_convolve(y, *x.shape[2:])
        batch_size = max(x.shape[0], y.shape[0])
        output = repeat_for_stacks(x, batch_size).add_(repeat_for_stacks(y, batch_size))
        return self.activation(output)

    def _upsample_and_convolve(self, y: Tensor, height: int, width: int) -> Tensor:
        """Apply the nine taps before upsampling, with which a 1x1 convolution commutes."""
        batch_size, _, in_height, in_width = y.shape
        taps = F.conv2d(y, self.tap_weights).permute(0, 2, 3, 1).unflatten(3, (3, 3, -1))
        column_matrix = _build_upsampling_matrix(in_width, width, y.device).to(taps.dtype)
        row_matrix = _build_upsampling_matrix(in_height, height, y.device).to(taps.dtype)
        rows = column_matrix @ taps.transpose(2, 3).flatten(3, 4)
        output = row_matrix @ rows.reshape(batch_size, in_height * 3, -1)
        return output.unflatten(2, (width, -1)).permute(0, 3, 1, 2)


def _build_upsampling_matrix(in_length: int, out_length: int, device: torch.device) -> Tensor:
    """Return `[out_length, in_length * 3]`: linear interpolation, shifted by each of three taps."""
    basis = torch.eye(in_length, device=device)[None, :, None]
    padded = F.pad(resize(basis, (1, out_length))[0, :, 0], (1, 1))
    shifted = torch.stack([padded[:, tap : tap + out_length] for tap in range(3)], dim=1)
    return shifted.flatten(0, 1).T

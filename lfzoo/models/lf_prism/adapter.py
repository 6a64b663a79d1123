"""A linear adapter, which maps a trained LF-Prism to other classes without changing its layers."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lfzoo.layers.blocks import Classifier
from lfzoo.models.lf_prism.cells import merge_cells
from lfzoo.models.lf_prism.guide import CELL_SIZE, LAYER_COUNT
from lfzoo.ops.image import disable_autocast, list_shifted_maps, resize

# In pixels per view step. It prevents amplifying the noise of a flat scene.
_MIN_DISPARITY_STD = 0.05


class ClassMixer(Classifier):
    """Maps source logits to the logarithm of a weighted sum of their probabilities.

    `weight[c, k]` is the log weight of source class `k` in class `c`. A union of classes is not
    linear in the classifier's input, so no combination of classifier rows can replace this layer.
    """

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        with disable_autocast(x):
            mixture = F.conv2d(x.float().softmax(1), self.weight.float().exp())
            return mixture.log() + self.bias.float()[:, None, None]


class Adapter(nn.Module):
    """Adds linear probes to a mixture of the source classes.

    The logits are affine in the probes' parameters, so fitting them is a convex problem.

    Args:
        source_class_count: The number of classes of the model's own classifier.
        class_count: The number of output classes.
        patch_channels: The width of the backbone's features.
        pixel_channels: The width of the features that the model's classifier reads.
    """

    def __init__(
        self, source_class_count: int, class_count: int, patch_channels: int, pixel_channels: int
    ) -> None:
        super().__init__()
        self.mixer = ClassMixer(source_class_count, class_count, dropout=0)
        widths = {"patches": patch_channels, "pixels": pixel_channels, "disparity": 1}
        self.probes = nn.ModuleDict(
            {name: Classifier(width, class_count, dropout=0) for name, width in widths.items()}
        )

    def forward(
        self, source_logits: Tensor, features: Tensor, maps: Mapping[str, Tensor]
    ) -> Tensor:
        """Return logits `[B, C, H, W]`, from the model's logits, features and encoded maps."""
        weights = _get_cell_weights(maps)
        cell_logits = resize(self.probes["patches"](maps["features"]), weights.shape[1:3])
        neighbours = torch.stack(list_shifted_maps(cell_logits), dim=1).permute(0, 3, 4, 1, 2)
        return (
            self.mixer(source_logits)
            + merge_cells(weights.to(neighbours.dtype).mT @ neighbours, CELL_SIZE)
            + self.probes["pixels"](features)
            + self.probes["disparity"](maps["relative_disparity"].to(features.dtype))
        )

    def sample_inputs(
        self, source_logits: Tensor, features: Tensor, maps: Mapping[str, Tensor], positions: Tensor
    ) -> dict[str, Tensor]:
        """Return the input `[N, channels]` of the mixer and of each probe, on the CPU.

        Args:
            source_logits: `[1, K, H, W]`.
            features: `[1, pixel_channels, H, W]`.
            maps: The result of `encode`.
            positions: `[N, 2]`, rows and columns as fractions of the image size, below 1.
        """
        positions = positions.to(features.device)
        rows, columns = (positions * positions.new_tensor(features.shape[2:])).long().T
        cell_rows, cell_columns = rows // CELL_SIZE, columns // CELL_SIZE
        pixel_indices = rows % CELL_SIZE * CELL_SIZE + columns % CELL_SIZE
        cell_weights = _get_cell_weights(maps)[0]
        weights = cell_weights[cell_rows, cell_columns, :, pixel_indices].float()
        cell_features = resize(maps["features"].float(), cell_weights.shape[:2])
        cell_features = cell_features.contiguous(memory_format=torch.channels_last)
        patches = weights.new_zeros(len(positions), cell_features.shape[1])
        for index, shifted in enumerate(list_shifted_maps(cell_features)):
            neighbours = shifted[0].permute(1, 2, 0)[cell_rows, cell_columns]
            patches.addcmul_(weights[:, index, None], neighbours)
        pixel_maps = {
            "mixer": source_logits,
            "pixels": features,
            "disparity": maps["relative_disparity"],
        }
        inputs = {name: x[0, :, rows, columns].T.float().cpu() for name, x in pixel_maps.items()}
        return {**inputs, "patches": patches.cpu()}


def _get_cell_weights(maps: Mapping[str, Tensor]) -> Tensor:
    """Return each pixel's weights of the 3x3 cells around it, `[B, h, w, 9, 64]`."""
    weights = maps["weights"].permute(0, 2, 3, 1).unflatten(3, (9, LAYER_COUNT, -1))
    return weights.sum(4)


def standardise_disparity(disparity: Tensor) -> Tensor:
    """Scale each map of `[B, 1, H, W]` to mean 0 and a standard deviation of about 1."""
    centred = disparity.float() - disparity.float().mean((2, 3), keepdim=True)
    return centred / (centred.square().mean((2, 3), keepdim=True).sqrt() + _MIN_DISPARITY_STD)

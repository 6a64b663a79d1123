"""Resizing and filtering that the light-field ops and models share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lfzoo.ops.views import to_float


def split_into_chunks(
    item_count: int, elements_per_item: int, reference: Tensor, cpu_budget: int = 2**21
) -> list[slice]:
    """Split items into chunks that fit a CPU's cache, or are large enough to saturate a GPU.

    Args:
        item_count: The number of items.
        elements_per_item: The number of tensor elements that one item needs.
        reference: Any tensor on the device that processes the chunks.
        cpu_budget: The elements in a chunk on a CPU. Other devices get 16 times as many.

    Returns:
        Consecutive slices. A size that is symbolic, in an export, gives a single slice.
    """
    if isinstance(item_count, torch.SymInt) or isinstance(elements_per_item, torch.SymInt):
        return [slice(0, item_count)]
    budget = cpu_budget if reference.device.type == "cpu" else cpu_budget * 16
    step = max(1, budget // elements_per_item)
    return [slice(start, min(start + step, item_count)) for start in range(0, item_count, step)]


def concatenate_chunks(chunks: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate `chunks` along `dim`, without the copy that `torch.cat` makes of a single one."""
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks), dim)


def disable_autocast(reference: Tensor) -> torch.autocast:
    """Return a context in which operators on the device of `reference` keep their input dtype."""
    return torch.autocast("cuda" if reference.is_cuda else "cpu", enabled=False)


def resize(feature_maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `[B, C, H, W]` bilinearly, without antialiasing. The dtype is preserved."""
    if tuple(feature_maps.shape[-2:]) == tuple(size):
        return feature_maps
    if feature_maps.is_cuda and feature_maps.dtype != torch.float32:
        with disable_autocast(feature_maps):  # CUDA's autocast would widen it to float32
            return F.interpolate(feature_maps, tuple(size), mode="bilinear")
    return F.interpolate(feature_maps, tuple(size), mode="bilinear")


def resize_pixels(pixels: Tensor, size: Sequence[int]) -> Tensor:
    """Resize images `[..., C, H, W]`, uint8 or float, to floats in 0..1, with antialiasing."""
    height, width = pixels.shape[-2:]
    if (height, width) == tuple(size):
        return to_float(pixels)
    # A very large image is converted to float one channel at a time, to bound the memory.
    channels = 1 if height * width > 2**23 else pixels.shape[-3]
    images = pixels.reshape(-1, channels, height, width)
    # Bilinear taps touch every pixel down to half size; below that, boxes are averaged as well.
    box_size = max(1, min(height // size[0], width // size[1]))
    intermediate_size = (size[0] * box_size, size[1] * box_size)
    chunks = [
        average_boxes(resize(to_float(images[chunk]), intermediate_size), box_size)
        for chunk in split_into_chunks(images.shape[0], channels * height * width, images)
    ]
    return concatenate_chunks(chunks).reshape(*pixels.shape[:-2], *size)


def average_boxes(feature_maps: Tensor, box_size: int) -> Tensor:
    """Average `[B, C, H, W]` over square boxes, whose size must divide H and W."""
    if box_size == 2:  # equal to pooling, and several times faster on a CPU
        return resize(feature_maps, (feature_maps.shape[-2] // 2, feature_maps.shape[-1] // 2))
    return feature_maps if box_size == 1 else F.avg_pool2d(feature_maps, box_size)


def resize_nearest(tensor: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `[..., H, W]` of any dtype by selecting the pixel under each new pixel's centre."""
    for axis, new_length in zip((-2, -1), size, strict=True):
        old_length = tensor.shape[axis]
        if old_length != new_length:
            # Centre i lies at (2i + 1) * old_length / (2 * new_length).
            end = 2 * new_length * old_length
            numerators = torch.arange(old_length, end, 2 * old_length, device=tensor.device)
            tensor = tensor.index_select(axis, numerators // (2 * new_length))
    return tensor


def compute_scale_factor(new_size: Sequence[int], old_size: Sequence[int]) -> float:
    """Return the mean over both axes of `new_size / old_size`."""
    return (new_size[0] / old_size[0] + new_size[1] / old_size[1]) / 2


def resize_disparity(disparity: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `[..., H, W]` without blurring depth edges, and scale its values with the image."""
    return resize_nearest(disparity, size) * compute_scale_factor(size, disparity.shape[-2:])


def list_shifted_maps(feature_maps: Tensor, radius: int = 1, dilation: int = 1) -> list[Tensor]:
    """Shift `[B, C, H, W]` to each position of a square window, with its border replicated."""
    height, width = feature_maps.shape[-2:]
    padded = F.pad(feature_maps, [radius * dilation] * 4, mode="replicate")
    starts = range(0, 2 * radius * dilation + 1, dilation)
    return [padded[..., y : y + height, x : x + width] for y in starts for x in starts]


def compute_weighted_quantiles(
    values: Tensor, weights: Tensor, quantile_levels: Sequence[float], dim: int
) -> list[Tensor]:
    """Return a weighted quantile for each level in 0..1, along `dim`, which keeps length one."""
    sorted_values, order = values.sort(dim)
    cumulative = weights.gather(dim, order).cumsum(dim)
    total = cumulative.narrow(dim, values.shape[dim] - 1, 1)
    indices = [(cumulative < level * total).sum(dim, keepdim=True) for level in quantile_levels]
    return [sorted_values.gather(dim, index) for index in indices]


def blur_3x3(feature_maps: Tensor, neighbour_weight: Tensor | float) -> Tensor:
    """Blur `[B, C, H, W]` with the separable kernel `[w, 1 - 2w, w]`, w = neighbour_weight."""
    padded = F.pad(feature_maps, [1] * 4, mode="replicate")
    weight = 2 * neighbour_weight
    rows = padded[..., 1:-1, :].lerp(padded[..., :-2, :].lerp(padded[..., 2:, :], 0.5), weight)
    return rows[..., 1:-1].lerp(rows[..., :-2].lerp(rows[..., 2:], 0.5), weight)


def dilate_maps(feature_maps: Tensor, radius: int) -> Tensor:
    """Return the maximum of `[..., C, H, W]` within `radius`, computed separably for speed."""
    kernel_size = 2 * radius + 1
    rows = F.max_pool2d(feature_maps, (kernel_size, 1), 1, (radius, 0))
    return F.max_pool2d(rows, (1, kernel_size), 1, (0, radius))

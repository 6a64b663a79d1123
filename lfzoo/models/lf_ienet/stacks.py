"""Batching of LF-IENet's stacks. Several stacks run as one batch, ordered by stack, then sample."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from lfzoo.core.outputs import Outputs, Request
from lfzoo.ops.image import split_into_chunks
from lfzoo.ops.views import Offset, Views, get_constant

DIRECTIONS: tuple[Offset, ...] = (
    (0, -1), (0, 1), (-1, 0), (1, 0), (-1, -1), (1, 1), (-1, 1), (1, -1),
)  # fmt: skip
"""The ray of each stack, in the authors' order."""

# Budgets for a CPU. On a GPU they cover all eight stacks, and all 24 of their views, at 640x480.
_STACK_BATCH_PIXELS = 160_000
_BACKBONE_BATCH_PIXELS = 480_000


def repeat_for_stacks(x: Tensor, batch_size: int) -> Tensor:
    """Repeat a result for the centre view, `[B, ...]`, to the `batch_size` of several stacks."""
    stack_count = batch_size // x.shape[0]
    return x if stack_count == 1 else torch.cat([x] * stack_count)


def iter_stack_batches(
    views: Views, stacks: Sequence[Sequence[Offset]], request: Request
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Gather the reference views of the requested stacks, one batch at a time.

    Args:
        views: The light fields.
        stacks: The offsets of each stack's reference views.
        request: Its `choices`, or else its `passes`, are indices into `stacks`.

    Yields:
        For each position in a stack, the pixels `[B, 3, H, W]` and the offsets `[B, 1, 2]`.
    """
    if request.choices is not None:
        yield _gather_per_sample(views, [stacks[index] for index in request.choices])
        return
    pixel_count = views.pixels.shape[0] * math.prod(views.size)
    for chunk in split_into_chunks(
        len(request.passes), pixel_count, views.pixels, _STACK_BATCH_PIXELS
    ):
        yield _gather_per_stack(views, [stacks[index] for index in request.passes[chunk]])


def _gather_per_stack(
    views: Views, stacks: Sequence[Sequence[Offset]]
) -> tuple[list[Tensor], list[Tensor]]:
    """Gather every one of `stacks` from every sample."""
    pixels, directions = [], []
    for offsets in zip(*stacks, strict=True):
        pixels.append(views.take(offsets).transpose(0, 1).flatten(0, 1))
        stack_directions = get_constant(offsets, views.pixels)[:, None, None]
        directions.append(stack_directions.expand(-1, views.pixels.shape[0], -1, -1).flatten(0, 1))
    return pixels, directions


def _gather_per_sample(
    views: Views, stacks: Sequence[Sequence[Offset]]
) -> tuple[list[Tensor], list[Tensor]]:
    """Gather `stacks[i]` from sample `i`."""
    pixels, directions = [], []
    for offsets in zip(*stacks, strict=True):
        views.require(offsets, "this stack")
        images = [
            sample[views.offsets.index(offset)]
            for sample, offset in zip(views.pixels.unbind(), offsets, strict=True)
        ]
        pixels.append(torch.stack(images))
        directions.append(torch.stack([get_constant([offset], views.pixels) for offset in offsets]))
    return pixels, directions


def encode_views(backbone: nn.Module, pixels: list[Tensor]) -> list[Tensor]:
    """Run the backbone on the reference views, in eval mode with as few batches as possible.

    Args:
        backbone: Maps images to features.
        pixels: `[B, 3, H, W]` for each position in a stack.

    Returns:
        `[B, C, h, w]` for each position.
    """
    if backbone.training or not pixels:  # a larger batch would change the batch norms' statistics
        return [backbone(images) for images in pixels]
    batch_size, _, height, width = pixels[0].shape
    pixel_count = batch_size * height * width
    features: list[Tensor] = []
    for chunk in split_into_chunks(len(pixels), pixel_count, pixels[0], _BACKBONE_BATCH_PIXELS):
        features.extend(backbone(torch.cat(pixels[chunk])).unflatten(0, (-1, batch_size)).unbind())
    return features


def merge_outputs(outputs: Sequence[Outputs], batch_size: int) -> Outputs:
    """Merge the outputs of several batches of stacks.

    Args:
        outputs: One for each batch of `iter_stack_batches`.
        batch_size: The number of samples.

    Returns:
        The logits of every stack, their mean features, and the first stack's auxiliary logits.
    """
    logits, features = [], []
    for output in outputs:
        logits.extend(output.logits[0].unflatten(0, (-1, batch_size)).unbind())
        if output.features is not None:
            features.extend(output.features.unflatten(0, (-1, batch_size)).unbind())
    aux = {name: aux_logits[:batch_size] for name, aux_logits in outputs[0].aux.items()}
    return Outputs(logits, torch.stack(features).mean(0) if features else None, aux)

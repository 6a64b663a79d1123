"""The self-query hub, which reduces any number of side views to one feature map."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from lfzoo.models.cmnext.layers import Scramble, contains_only, create_conv, create_depthwise_conv
from lfzoo.models.cmnext.mit import StageConfig
from lfzoo.ops.image import split_into_chunks
from lfzoo.ops.views import to_float


class SelfQuery(nn.Module):
    """Amplifies one view's features by a learned score of how informative each position is."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = LayerNorm2d(channels, eps=1e-6)
        self.score = nn.Sequential(
            create_depthwise_conv(channels, 3), create_conv(channels, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return x * (1 + self.score(x))


class SelfQueryHub(nn.Module):
    """Embeds and scores each view, and returns the element-wise maximum over the views."""

    def __init__(self, config: StageConfig, view_count: int, scramble: bool) -> None:
        super().__init__()
        self.scramble = Scramble() if scramble else nn.Identity()
        self.embed = config.create_embedding()
        self.queries = nn.ModuleList(SelfQuery(config.channels) for _ in range(view_count))

    def forward(
        self, views: Sequence[Tensor], side_features: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Select the largest value among the views.

        Args:
            views: The previous hub's views; in the first stage, images `[B, 3, H, W]`.
            side_features: The side branch's output in the previous stage, which is added to every
                view; None in the first stage.

        Returns:
            The maximum, `[B, C, h, w]`, and the views for the next hub.
        """
        scored = []
        for query, view in zip(self.queries, views, strict=True):
            if side_features is None:
                view = _convert_images(view, self.embed)
            else:
                view = self.scramble(view) + side_features
            scored.append(query(self.embed(view)))
        return reduce(_select_maximum, scored), scored


def _select_maximum(x: Tensor, y: Tensor) -> Tensor:
    """Compute `torch.maximum`, but save a mask for backward instead of both inputs."""
    return x.where(x >= y, y)


def _convert_images(images: Tensor, embedding_conv: nn.Conv2d) -> Tensor:
    """Convert side views to 0..1. Unlike the centre view, they are not normalised."""
    return to_float(images).to(embedding_conv.weight.dtype, memory_format=torch.channels_last)


class HubList(nn.ModuleList):
    """The hubs of all stages, which are optimised for inference together."""

    def for_inference(self) -> nn.Module:
        container_types = (SelfQueryHub, SelfQuery, nn.ModuleList, nn.Sequential)
        layer_types = (Scramble, nn.Identity, nn.Conv2d, LayerNorm2d, nn.Sigmoid)
        if not contains_only(self, *container_types, *layer_types):
            return self
        hubs = list(self)
        return nn.ModuleList(map(BatchedHub, hubs, [*hubs[1:], None]))


class BatchedHub(nn.Module):
    """A `SelfQueryHub` that processes a chunk of views at a time, with a running maximum.

    The next hub's embedding is linear, so it is applied to each view immediately and to the side
    branch's output later. Hubs therefore pass on embedded views, which have a quarter of the area.
    """

    norm_weights: Tensor
    norm_biases: Tensor
    score_kernels: Tensor
    score_biases: Tensor
    tap_sum_kernel: Tensor

    def __init__(self, module: Any, next_hub: Any) -> None:
        super().__init__()
        self.embed = module.embed
        self.next_embed = nn.Sequential(next_hub.scramble, next_hub.embed) if next_hub else None
        self.eps = module.queries[0].norm.eps
        kernels, biases = [], []
        for query in module.queries:
            # The depthwise and the pointwise convolution fold into one 3x3 kernel.
            depthwise_conv, pointwise_conv, _ = query.score
            channel_weights = pointwise_conv.weight.flatten()
            kernels.append(depthwise_conv.weight.flatten(1).T * channel_weights)
            biases.append((channel_weights @ depthwise_conv.bias + pointwise_conv.bias)[None])
        view_parameters = {
            "norm_weights": [query.norm.weight[None] for query in module.queries],
            "norm_biases": [query.norm.bias[None] for query in module.queries],
            "score_kernels": kernels,
            "score_biases": biases,
        }
        for name, tensors in view_parameters.items():
            self.register_buffer(name, torch.stack(tensors).detach())
        self.register_buffer("tap_sum_kernel", torch.eye(9).view(1, 9, 3, 3).to(kernels[0]))

    def forward(
        self, views: Sequence[Tensor], side_features: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """As `SelfQueryHub.forward`, but hubs pass on chunks of N views, `[N * B, C, h, w]`."""
        conv = self.embed
        chunks: Iterable[Tensor] = views
        side_embedding = None
        if side_features is None:
            batch_size = views[0].shape[0]
            chunks = (
                conv(_convert_images(torch.cat(list(views[indices])), conv))
                for indices in split_into_chunks(len(views), views[0].numel(), views[0])
            )
        else:
            batch_size = side_features.shape[0]
            side_embedding = F.conv2d(side_features, conv.weight, None, conv.stride, conv.padding)

        maximum = None
        next_chunks = []
        start = 0
        for chunk in chunks:
            x = chunk.permute(0, 2, 3, 1).unflatten(0, (-1, batch_size))
            if side_embedding is not None:
                x += side_embedding.permute(0, 2, 3, 1)
            x = self._score_views(x, slice(start, start + x.shape[0]))
            start += x.shape[0]
            for view in x.unbind():
                maximum = view if maximum is None else torch.maximum(maximum, view)
            if self.next_embed:
                next_chunks.append(self.next_embed(x.flatten(0, 1).permute(0, 3, 1, 2)))
        assert maximum is not None
        return maximum.permute(0, 3, 1, 2), next_chunks

    def _score_views(self, x: Tensor, view_indices: slice) -> Tensor:
        """Apply each view's `SelfQuery` to channels-last views `[N, B, h, w, C]`."""
        view_count, _, height, width, channels = x.shape
        rows = F.layer_norm(x.flatten(1, 3), [channels], eps=self.eps)
        rows = torch.addcmul(
            self.norm_biases[view_indices].to(rows), rows, self.norm_weights[view_indices].to(rows)
        )
        # A 3x3 convolution with one output: nine dot products per position, then a shifted sum.
        taps = (self.score_kernels[view_indices] @ rows.mT).view(view_count, 9, -1, height, width)
        scores = F.conv2d(taps.transpose(1, 2).flatten(0, 1), self.tap_sum_kernel, padding=1)
        scores = scores.view(view_count, -1, 1) + self.score_biases[view_indices].to(scores)
        return rows.mul_(1 + scores.sigmoid()).view(x.shape)

"""Run the disparity network with the weights that ship in the package."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lfzoo.ops.disparity.matching import get_level_size
from lfzoo.ops.disparity.network import DisparityNetwork
from lfzoo.ops.views import Offset, Views

WEIGHTS_PATH = Path(__file__).with_name("weights.safetensors")

_MAX_COARSE_AREA = 384 * 384

_networks: dict[str, DisparityNetwork] = {}


@torch.compiler.assume_constant_result
def _load_network(device: torch.device) -> str:
    """Cache the network for `device`, and return its key. `torch.compile` runs this untraced."""
    key = str(device)
    if key not in _networks:
        # The cached tensors must be real, whichever mode the first caller is in.
        real_tensors = _disable_current_modes if torch.compiler.is_compiling() else nullcontext
        with real_tensors(), torch.inference_mode(False):
            with torch.device("meta"):  # skips the random initialisation
                network = DisparityNetwork()
            state = load_file(WEIGHTS_PATH)
            state = {name: tensor.to(device, torch.float32) for name, tensor in state.items()}
            network.load_state_dict(state, assign=True)
        _networks[key] = network.requires_grad_(False).eval()
    return key


def get_network(device: torch.device) -> DisparityNetwork:
    """Return the pretrained network on `device`. All callers share it."""
    key = _load_network(device)
    return _networks[key]


def estimate_learned_disparity(
    views: Views,
    offsets: Sequence[Offset],
    disparity_range: tuple[float, float] | None,
    *,
    coarse: bool,
) -> tuple[Tensor, Tensor]:
    """Estimate the centre view's disparity.

    Args:
        views: The centre view and at least one other.
        offsets: The views to read, among them the centre.
        disparity_range: The lowest and highest disparity of the plane sweep.
        coarse: Stop after the coarse levels, and upsample.

    Returns:
        The disparity and its confidence, each `[B, H, W]`.
    """
    level_index = 0
    while math.prod(get_level_size(views.size, level_index)) > _MAX_COARSE_AREA:
        level_index += 1
    predictions = get_network(views.device)(
        views,
        offsets,
        level_index,
        disparity_range,
        # A third level widens the context and shrinks the sweep. Small images save its operators.
        coarse_pass_count=2 if coarse and level_index == 0 else 3,
        final_pass_count=0 if coarse else 2,
    )
    for prediction in predictions:
        last = prediction
    # A blank scene supports no disparity at all.
    has_support = last.confidence.amax((2, 3), keepdim=True) > 0.01
    maps = torch.cat([last.shift * has_support / last.shift_per_disparity, last.confidence], dim=1)
    disparity, confidence = F.interpolate(maps, views.size).unbind(1)
    return disparity, confidence

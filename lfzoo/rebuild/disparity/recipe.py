"""Train the disparity network from scratch."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from random import Random

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from timm.optim import Muon
from torch import Tensor

from lfzoo.arguments import validate_number
from lfzoo.io.atomic import write_file
from lfzoo.ops.disparity import semiglobal
from lfzoo.ops.disparity.network import DisparityNetwork, Prediction
from lfzoo.ops.image import resize
from lfzoo.rebuild.disparity.batches import Batch, BatchSampler, BatchShape
from lfzoo.rebuild.disparity.streets import render_streets
from lfzoo.training.loop import TrainingLoop, create_cosine_schedule, fork_seeded_rng

STEP_COUNT = 5_500
BATCH_SHAPES = ((2, 72), (2, 72), (1, 120))
STREET_COUNT = 40


def rebuild_disparity_weights(
    work_directory: Path,
    scale: float = 1.0,
    device: str | torch.device = "cpu",
    *,
    overwrite: bool = False,
) -> Path:
    """Render the streets, train the network and write its weights. An interrupted run resumes.

    Args:
        work_directory: Its subdirectory `disparity` receives the streets, checkpoint and weights.
        scale: Multiplies the number of streets and steps.
        device: The training device. The full recipe is impractical on a CPU.
        overwrite: Whether to replace a weights file that this function did not write.

    Returns:
        The float16 weights file, which can replace `lfzoo/ops/disparity/weights.safetensors`.
    """
    scale = validate_number("scale", scale, min_value=1e-6)
    directory = Path(work_directory).expanduser() / "disparity"
    step_count, street_count = math.ceil(scale * STEP_COUNT), math.ceil(scale * STREET_COUNT)
    street_directory = directory / f"streets_{street_count}"
    weights_path = directory / "weights.safetensors"
    render_streets(street_directory, street_count)
    with fork_seeded_rng(0):
        network = DisparityNetwork().to(device)
    checkpoint_path = directory / f"checkpoint_{step_count}.pt"
    train_network(network, street_directory, checkpoint_path, step_count=step_count)
    state = {
        name: tensor.cpu().half().contiguous() for name, tensor in network.state_dict().items()
    }
    with write_file(weights_path, "weights", overwrite=overwrite) as path:
        save_file(state, path, metadata={"licence": "Apache-2.0"})
    return weights_path


def compute_loss(predictions: Iterable[Prediction], disparity: Tensor) -> Tensor:
    """Return the mean loss of all passes, weighted towards the finer levels.

    Args:
        predictions: The network's passes.
        disparity: The ground truth, `[B, H, W]`.
    """
    losses, total_weight = [], 0.0
    targets: dict[torch.Size, Tensor] = {}
    for prediction in predictions:
        if prediction.mixture is None:
            continue
        logits, means, log_scale, accuracy_logit = prediction.mixture
        size = logits.shape[2:]
        if size not in targets:
            # Interpolation is exact on a slanted surface, but invents depths at an edge.
            nearest = F.interpolate(disparity[:, None], size, mode="nearest-exact")
            interpolated = resize(disparity[:, None], size)
            is_smooth = (interpolated - nearest).abs() * prediction.shift_per_disparity < 0.15
            targets[size] = interpolated.where(is_smooth, nearest)
        target = targets[size] * prediction.shift_per_disparity
        # Heavy tails keep pixels that have no candidate near the target from dominating.
        distances = (means - target).abs() * ((-log_scale).exp() / 3)
        likelihood = (logits.log_softmax(1) - 4 * distances.log1p()).logsumexp(1, keepdim=True)
        error = (prediction.shift - target).abs()
        confidence_loss = F.binary_cross_entropy_with_logits(accuracy_logit, (error < 0.5).float())
        loss = (log_scale - likelihood + 1.5 * (error / 0.15).log1p()).mean() + confidence_loss / 2
        weight = (size[1] / disparity.shape[2]) ** 0.25
        losses.append(weight * loss)
        total_weight += weight
    return torch.stack(losses).sum() / total_weight


def _compute_batch_loss(network: DisparityNetwork, batch: Batch, rng: Random) -> Tensor:
    """Run a random schedule of passes, so that the weights serve any image size."""
    views = batch.views
    (level_index,) = rng.choices([0, 1, 2], [2.8, 6.8, 0.4])
    final_pass_count = rng.choice([(0, 0, 1), (1, 1, 2), (1,)][level_index])
    if len(views.offsets) <= semiglobal.MAX_VIEW_COUNT:  # its coarse levels have no weights
        final_pass_count = max(1, final_pass_count)
    predictions = network(views, views.offsets, level_index, final_pass_count=final_pass_count)
    return compute_loss(list(predictions), batch.disparity)


def train_network(
    network: DisparityNetwork,
    street_directory: Path,
    checkpoint_path: Path,
    *,
    step_count: int,
    learning_rate: float = 4e-3,
    batch_shapes: Sequence[BatchShape] = BATCH_SHAPES,
    seed: int = 0,
    timeout_seconds: float = math.inf,
    on_loss: Callable[[int, float], object] | None = None,
) -> int:
    """Train `network` in place, on its device, resuming from `checkpoint_path` if it exists.

    Args:
        network: The network to train.
        street_directory: The output of `render_streets`.
        checkpoint_path: The training loop's checkpoint.
        step_count: The number of optimiser steps.
        learning_rate: The peak of the cosine schedule.
        batch_shapes: Each step has one of these, at random.
        seed: Selects the scenes.
        timeout_seconds: If the steps would take longer, the schedule is shortened to this time.
        on_loss: Called with each step's number and loss.

    Returns:
        The number of completed steps.
    """
    device = next(network.parameters()).device
    sampler = BatchSampler(street_directory, batch_shapes, device)
    cosine_schedule = create_cosine_schedule(step_count, warm_up_fraction=0.015)
    start_time = time.monotonic()

    def get_time_fraction() -> float:
        return min(1.0, (time.monotonic() - start_time) / timeout_seconds)

    def load_batch(step: int) -> tuple[Batch, Random]:
        rng = Random(f"{seed}/{step}")
        return sampler.sample_batch(step, rng), rng

    loop = TrainingLoop(
        network,
        Muon(network.parameters(), learning_rate, weight_decay=0.03, nesterov=True, momentum=0.9),
        step_count,
        schedule=lambda step: min(
            cosine_schedule(step), math.cos(get_time_fraction() * math.pi / 2) ** 2
        ),
        seed=seed,
        checkpoint_path=checkpoint_path,
        progress_label="disparity",
    )
    loop.resume()
    loop.run(
        lambda batch: _compute_batch_loss(network, *batch),
        lambda steps: map(load_batch, steps),
        on_step=lambda step: get_time_fraction() == 1,
        on_loss=on_loss,
    )
    return loop.step

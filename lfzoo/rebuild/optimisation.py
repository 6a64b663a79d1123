"""Train the layers that follow a frozen backbone."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from timm.optim import Muon
from torch import Tensor

from lfzoo.core import LightFieldModel
from lfzoo.training.loop import TrainingLoop, create_cosine_schedule


def train_stage(
    model: LightFieldModel,
    compute_loss: Callable[[np.random.Generator], Tensor],
    step_count: float,
    learning_rate: float,
    checkpoint_path: Path,
) -> None:
    """Run Muon with a cosine schedule, then put `model` in evaluation mode.

    Args:
        model: The model, on its device.
        compute_loss: Samples a batch with the step's generator, and returns its loss.
        step_count: The number of steps, which is rounded to at least 2.
        learning_rate: The peak learning rate.
        checkpoint_path: The stage resumes from this file if it exists.
    """
    total_steps = max(2, round(step_count))
    loop = TrainingLoop(
        model,
        _create_optimiser(model, learning_rate),
        total_steps,
        schedule=create_cosine_schedule(total_steps),
        precision="float32",  # each loss enables autocast after it has sampled its batch
        checkpoint_path=checkpoint_path,
        checkpoint_interval_seconds=300,
        progress_label=checkpoint_path.stem,
    )
    loop.resume()
    loop.run(lambda step: compute_loss(np.random.default_rng([step, total_steps])))
    model.eval()


def _create_optimiser(model: LightFieldModel, learning_rate: float) -> Muon:
    # On frozen features, Muon needs about a fifth of AdamW's steps.
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        is_hidden = parameter.ndim > 1 and parameter.shape[1] > 1 and "classifier" not in name
        if parameter.requires_grad:
            (matrices if is_hidden and name.endswith("weight") else others).append(parameter)
    groups = [{"params": matrices, "weight_decay": 0.2}, {"params": others, "use_fallback": True}]
    return Muon(groups, learning_rate, nesterov=True, betas=(0.9, 0.98))

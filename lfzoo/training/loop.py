"""The training loop, for any `nn.Module` and any loss."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm.auto import tqdm

from lfzoo.core.precision import create_autocast_context, parse_precision
from lfzoo.errors import LFZooRuntimeError, LFZooValueError
from lfzoo.io.atomic import write_atomically
from lfzoo.layers.blocks import has_native_bfloat16
from lfzoo.weights.state_dict import load_state_strictly

CHECKPOINT_VERSION = 1

Schedule = Callable[[int], float]
"""Maps a step index, from 0, to a multiplier of each parameter group's initial learning rate."""

# Reading a loss blocks until the accelerator is idle, so losses are read in groups.
_STEPS_PER_SYNCHRONISATION = 25
_LOOP_KEYS = ("format_version", "model", "optimiser", "scaler", "step")


def create_cosine_schedule(step_count: int, warm_up_fraction: float = 0.04) -> Schedule:
    """Return a cosine decay to 0 over `step_count` steps, multiplied by a linear warm-up."""
    warm_up_step_count = max(1.0, warm_up_fraction * step_count)

    def compute_multiplier(step: int) -> float:
        warm_up = min(1.0, (step + 1) / warm_up_step_count)
        return warm_up * math.cos(step / step_count * math.pi / 2) ** 2

    return compute_multiplier


def select_training_dtype(precision: str | torch.dtype, device: torch.device) -> torch.dtype:
    """Return the autocast dtype. "auto" selects 16 bits on CUDA and float32 elsewhere."""
    if precision != "auto":
        return parse_precision(precision)
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if has_native_bfloat16(device) else torch.float16


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's generators for the CPU and `device` in the block, and restore them after it."""
    accelerators = [] if device is None or device.type == "cpu" else [device]
    if accelerators and accelerators[0].type == "cuda" and not torch.cuda.is_initialized():
        accelerators = []  # CUDA has no generator before it is initialised
    device_type = accelerators[0].type if accelerators else "cuda"
    with torch.random.fork_rng(accelerators, device_type=device_type):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the contents of a checkpoint that `TrainingLoop` wrote, on the CPU."""
    try:
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        is_newer = checkpoint["format_version"] > CHECKPOINT_VERSION
    except Exception as error:  # a corrupt archive raises many exception types
        raise LFZooValueError(
            f"the checkpoint {path} is corrupt ({error}); train into a new directory"
        ) from error
    if is_newer:
        raise LFZooValueError(f"{path} was written by a newer lfzoo; upgrade to resume it")
    return checkpoint


@dataclass
class TrainingLoop:
    """Minimises a loss, with a schedule, clipping, mixed precision and resumable checkpoints.

    Torch's generators are seeded at each step from `seed` and the step index, so a resumed run
    equals an uninterrupted one. The loop never calls `module.train()` or `module.eval()`. Except
    in float16, whose gradient scaler reads a flag, a step does not synchronise with the host.

    Attributes:
        module: The module that checkpoints store. It must already be on its device.
        optimiser: Each parameter group has its peak learning rate.
        step_count: The total number of optimiser steps.
        schedule: The learning rate multiplier at each step; by default constant.
        max_gradient_norm: The limit for gradient clipping, or None.
        precision: "auto", "float32", "float16" or "bfloat16".
        micro_batch_count: The number of batches whose gradients are averaged in one step.
        seed: The seed of torch's generators.
        checkpoint_path: Replaced unconditionally, periodically and when `run` returns.
        checkpoint_interval_seconds: The time between periodic checkpoints.
        metadata: Further entries of the checkpoint: tensors and JSON values.
        progress_label: The progress bar's label.
        step: The number of completed steps.
    """

    module: nn.Module
    optimiser: Optimizer
    step_count: int
    _: KW_ONLY
    schedule: Schedule = lambda step: 1.0
    max_gradient_norm: float | None = 1.0
    precision: str | torch.dtype = "auto"
    micro_batch_count: int = 1
    seed: int = 0
    checkpoint_path: Path | None = None
    checkpoint_interval_seconds: float = 60
    metadata: dict[str, Any] = field(default_factory=dict)
    progress_label: str = "training"
    step: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        groups = self.optimiser.param_groups
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._peak_learning_rates = [group["lr"] for group in groups]
        self.device: torch.device = self._parameters[0].device
        self.dtype = select_training_dtype(self.precision, self.device)
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self._is_distributed = dist.is_available() and dist.is_initialized()
        self._rank = dist.get_rank() if self._is_distributed else 0
        self._unread_losses: list[Tensor] = []
        self._checkpoint_step = 0
        self._checkpoint_time = time.monotonic()

    def resume(self) -> bool:
        """Restore the state and `metadata` from `checkpoint_path`. Return whether it exists."""
        if self.checkpoint_path is None or not self.checkpoint_path.exists():
            return False
        checkpoint = read_checkpoint(self.checkpoint_path)
        module_name = type(self.module).__name__
        load_state_strictly(self.module, checkpoint["model"], self.checkpoint_path, module_name)
        self.optimiser.load_state_dict(checkpoint["optimiser"])
        if checkpoint["scaler"]:
            self._scaler.load_state_dict(checkpoint["scaler"])
        self.step = self._checkpoint_step = checkpoint["step"]
        self.metadata |= {key: value for key, value in checkpoint.items() if key not in _LOOP_KEYS}
        return True

    def save_checkpoint(self) -> None:
        """Write `checkpoint_path`, if it is set and this process has rank 0."""
        self._checkpoint_step = self.step
        self._checkpoint_time = time.monotonic()
        if self.checkpoint_path is None or self._rank != 0:
            return
        # A diverged state must not replace the last valid checkpoint.
        if not all(parameter.isfinite().all() for parameter in self._parameters):
            raise self._create_divergence_error(f"a weight is not finite at step {self.step}")
        checkpoint = {
            **self.metadata,
            "format_version": CHECKPOINT_VERSION,
            "model": self.module.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "scaler": self._scaler.state_dict(),
            "step": self.step,
        }
        with write_atomically(self.checkpoint_path) as path, path.open("wb") as stream:
            torch.save(checkpoint, stream)

    def run(
        self,
        compute_loss: Callable[[Any], Tensor],
        load_batches: Callable[[range], Iterable[Any]] = iter,
        *,
        on_step: Callable[[int], bool | None] | None = None,
        on_loss: Callable[[int, float], object] | None = None,
        no_sync: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """Run the remaining steps.

        Args:
            compute_loss: Maps a batch to a scalar loss. It runs under autocast.
            load_batches: Maps the remaining indices, `step * micro_batch_count + k`, to their
                batches. It runs without autocast. By default a batch is its index.
            on_step: Called with the number of completed steps. Returning True stops the run.
            on_loss: Called with each step's number and loss, up to 25 steps late on a GPU.
            no_sync: `DistributedDataParallel.no_sync`, for all but a step's last micro-batch.

        Raises:
            RuntimeError: If the loss is not finite.
        """
        first_index = self.step * self.micro_batch_count
        batches = iter(load_batches(range(first_index, self.step_count * self.micro_batch_count)))
        interval = 1 if self.device.type == "cpu" else _STEPS_PER_SYNCHRONISATION
        with tqdm(
            desc=self.progress_label,
            initial=self.step,
            total=self.step_count,
            disable=self._rank != 0,
            mininterval=1,
        ) as progress_bar:
            should_stop = False
            while self.step < self.step_count and not should_stop:
                step_seed = hash((self.seed, self.step, self._rank)) % 2**63
                with fork_seeded_rng(step_seed, self.device):
                    self._run_step(compute_loss, batches, no_sync)
                progress_bar.update()
                if self.step % interval == 0 or self.step == self.step_count:
                    self._report_losses(on_loss, progress_bar)
                should_stop = on_step is not None and bool(on_step(self.step))
                if time.monotonic() - self._checkpoint_time > self.checkpoint_interval_seconds:
                    self.save_checkpoint()
            self._report_losses(on_loss, progress_bar)
        if self._checkpoint_step != self.step:
            self.save_checkpoint()

    def _run_step(
        self,
        compute_loss: Callable[[Any], Tensor],
        batches: Iterator[Any],
        no_sync: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        multiplier = self.schedule(self.step)
        for group, peak in zip(self.optimiser.param_groups, self._peak_learning_rates, strict=True):
            group["lr"] = peak * multiplier
        total_loss = torch.zeros((), device=self.device)
        for index in range(self.micro_batch_count):
            batch = next(batches)
            is_last = index == self.micro_batch_count - 1
            with nullcontext() if is_last else no_sync():
                with create_autocast_context(self.dtype, self.device):
                    loss = compute_loss(batch) / self.micro_batch_count
                self._scaler.scale(loss).backward()
            total_loss += loss.detach()
        if self.max_gradient_norm is not None:
            self._scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_(self._parameters, self.max_gradient_norm)
        self._scaler.step(self.optimiser)
        self._scaler.update()
        self.module.zero_grad()
        self.optimiser.zero_grad()
        self._unread_losses.append(total_loss)
        self.step += 1

    def _report_losses(
        self, on_loss: Callable[[int, float], object] | None, progress_bar: tqdm[Any]
    ) -> None:
        """Copy the unread losses to the host, averaged over the processes, and check them."""
        if not self._unread_losses:
            return
        losses = torch.stack(self._unread_losses)
        self._unread_losses.clear()
        if self._is_distributed:
            dist.all_reduce(losses)
            losses /= dist.get_world_size()
        for step, loss in enumerate(losses.tolist(), self.step - len(losses) + 1):
            if not math.isfinite(loss):
                raise self._create_divergence_error(f"the loss is {loss} at step {step}")
            if on_loss is not None:
                on_loss(step, loss)
        progress_bar.set_postfix(loss=f"{float(losses.mean()):.4f}", refresh=False)

    def _create_divergence_error(self, cause: str) -> LFZooRuntimeError:
        return LFZooRuntimeError(
            f"{cause}; train again with a lower learning rate, or with precision='float32'"
        )

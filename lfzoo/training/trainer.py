"""A segmentation run on `TrainingLoop`: validation, the best model, logs and early stopping."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lfzoo.classes import IGNORE
from lfzoo.core import LightFieldModel
from lfzoo.core.recipes import Recipe
from lfzoo.errors import LFZooFileNotFoundError, LFZooRuntimeError
from lfzoo.evaluation.selection import compute_scene_digests
from lfzoo.ops.views import Views
from lfzoo.training.activation_checkpointing import Checkpointing
from lfzoo.training.batches import Batch, CropBatches
from lfzoo.training.distributed import ProcessGroup, copy_with_sync_batch_norm
from lfzoo.training.feature_batches import CachedFeatureBatches
from lfzoo.training.logs import FileLog, RunLog, format_scores
from lfzoo.training.loop import TrainingLoop, fork_seeded_rng
from lfzoo.training.objective import Objective
from lfzoo.training.run_directory import CHECKPOINT_FILE, SCORES_FILE, write_json
from lfzoo.training.validation import MEAN_SCORE_NAMES, Scores, Validator

ValidationCallback = Callable[[LightFieldModel, Scores], object]

MAX_ACTIVATION_BYTES = 5e9
"""Weights, gradients, optimiser state and temporary tensors need the rest of a 10 GB GPU."""


def check_resumable(directory: Path) -> None:
    """Raise if the run in `directory` has a saved model but no checkpoint."""
    has_model = any((directory / name / "config.json").exists() for name in ("best", "last"))
    if has_model and not (directory / CHECKPOINT_FILE).exists():
        raise LFZooFileNotFoundError(
            f"{directory} contains a model but no {CHECKPOINT_FILE} to resume from; "
            "pass this directory as the model, and train into a new one"
        )


def _move_to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _move_to_device(item, device) for name, item in value.items()}
    if not isinstance(value, Tensor | Views):
        return value
    # Only CUDA retains the source of a non-blocking copy until the copy completes.
    if device.type == "cuda":
        return value.pin_memory().to(device, non_blocking=True)
    return value.to(device)


@dataclass
class Trainer:
    """One process's state in a training run.

    Attributes:
        overwrite_models: Whether to replace files in `best/` and `last/` that have no manifest.
    """

    objective: Objective
    recipe: Recipe
    batches: CropBatches | CachedFeatureBatches
    validator: Validator
    output_directory: Path
    process_group: ProcessGroup
    on_validation: ValidationCallback | None = None
    overwrite_models: bool = False

    def __post_init__(self) -> None:
        recipe = self.recipe
        self.model = self.objective.model
        scene_count = len(self.batches.samples.scenes)
        step_count = recipe.in_steps(recipe.steps, scene_count)
        interval = recipe.validate_every or math.ceil(step_count / 5)
        self._validation_interval = recipe.in_steps(interval, scene_count)
        self._learning_rates = recipe.rates(step_count)
        self.loop = TrainingLoop(
            self.model,
            recipe.optimiser(self.model, recipe.learning_rate),
            step_count,
            schedule=lambda step: self._learning_rates[step] / recipe.learning_rate,
            max_gradient_norm=recipe.clip,
            precision=recipe.precision,
            micro_batch_count=self.batches.shard.micro_batch_count,
            seed=self.batches.samples.seed,
            checkpoint_path=self.output_directory / CHECKPOINT_FILE,
        )
        self._best_scores: Scores = {}
        self._history: list[Scores] = []
        self._log = RunLog()
        self._memory_context: AbstractContextManager[None] | None = None
        self._selection_scenes: tuple[str, ...] = ()
        if self.validator.scenes is not None and self.validator.selects_checkpoint:
            self._selection_scenes = compute_scene_digests(self.validator.scenes)

    def run(self, *, is_data_verified: bool) -> Scores:
        """Start or resume the run, finish it, and load the best weights into the model.

        Args:
            is_data_verified: Whether a resumed run's data is known to be unchanged. Otherwise
                the best model is scored again.

        Returns:
            The best model's scores.
        """
        is_resumed = self.loop.resume()
        if self.process_group.is_main:
            first_step = self.loop.step + 1 if is_resumed else 0
            self._log = FileLog(self.output_directory, first_step, self.model.class_colours)
        with closing(self._log):
            self._log.write_message(f"Training: {self.batches.samples.scenes.summary()}")
            self._log.write_message(self.validator.describe_scenes())
            should_stop = self._resume(is_data_verified) if is_resumed else self._validate()
            if not should_stop and self.loop.step < self.loop.step_count:
                self._run_steps()
            self._log.flush()
        self._load_best_weights()
        self.model.selection_scenes = self._selection_scenes
        return self._best_scores

    def _resume(self, is_data_verified: bool) -> bool:
        """Restore the scores from the checkpoint. Return whether the run had stopped early."""
        stored = self.loop.metadata
        step_count = self.loop.step_count
        is_extended = stored.get("steps", step_count) < step_count
        self._best_scores = stored["best"]
        self._history = stored.get("history", [])
        self._log.write_message(f"Resuming at step {self.loop.step} of {step_count}")
        if not is_data_verified:
            current_state = {
                key: tensor.to("cpu", copy=True) for key, tensor in self.model.state_dict().items()
            }
            self._load_best_weights()
            self._best_scores = self.validator.compute_scores(self._best_scores["step"], RunLog())
            self.model.load_state_dict(current_state)
        self._update_metadata()
        self._save_models()
        return not is_extended and self._is_patience_exhausted()

    def _run_steps(self) -> None:
        objective = self.objective
        is_distributed = self.process_group.world_size > 1
        # SyncBatchNorm runs only on GPUs, so CPU processes use local statistics.
        if is_distributed and self.recipe.sync_batch_norm and self.loop.device.type != "cpu":
            objective = copy_with_sync_batch_norm(objective)
        wrapped: Any = DistributedDataParallel(objective) if is_distributed else objective

        def compute_loss(batch: Batch) -> Tensor:
            if self._memory_context is None:
                self._memory_context = self._create_memory_context(objective, batch)
            with self._memory_context:
                loss: Tensor = wrapped(**batch)
            return loss

        objective.train()
        try:
            self.loop.run(
                compute_loss,
                self._load_batches,
                on_step=lambda step: self._is_validation_step(step) and self._validate(),
                on_loss=self._log_loss,
                no_sync=wrapped.no_sync if is_distributed else nullcontext,
            )
        except torch.OutOfMemoryError as error:
            raise self._create_memory_error() from error

    def _load_batches(self, batch_indices: range) -> Iterator[Batch]:
        for batch in self.batches.load_batches(batch_indices):
            # On the host, so that the check does not wait for the GPU.
            batch["has_labels"] = bool((batch["labels"] != IGNORE).any())
            yield _move_to_device(batch, self.loop.device)

    def _create_memory_context(
        self, objective: Objective, batch: Batch
    ) -> AbstractContextManager[None]:
        """Return activation checkpointing if it is requested or the batch needs it."""
        is_requested = self.recipe.checkpoint_activations
        if is_requested is False:
            return nullcontext()
        with fork_seeded_rng(0, self.loop.device):  # the measurement must not advance the RNG
            checkpointing = Checkpointing(objective.model, lambda: objective(**batch))
        byte_count = checkpointing.activation_bytes
        if not self.process_group.reduce_any(is_requested or byte_count > MAX_ACTIVATION_BYTES):
            return nullcontext()
        self._log.write_message(f"Checkpointing activations of {byte_count / 1e9:.1f} GB")
        return checkpointing

    def _create_memory_error(self) -> LFZooRuntimeError:
        shard = self.batches.shard
        local_size = shard.batch_size // shard.world_size
        candidates = range(shard.micro_batch_count + 1, local_size + 1)
        if count := next((count for count in candidates if local_size % count == 0), None):
            hint = f"add --resume --accumulate {count} (resume=True, accumulate={count})"
        else:
            hint = (
                "add --resume --checkpoint-activations (resume=True, checkpoint_activations=True), "
                "or train with a smaller crop"
            )
        return LFZooRuntimeError(
            f"the GPU ran out of memory on {shard.micro_batch_size} samples at once; {hint}"
        )

    def _log_loss(self, step: int, loss: float) -> None:
        learning_rate = self._learning_rates[step - 1]
        self._log.add_scalars({"train/learning_rate": learning_rate, "train/loss": loss}, step)

    def _is_validation_step(self, step: int) -> bool:
        if step == self.loop.step_count:
            return True
        has_started = step >= self.recipe.validate_from * self.loop.step_count
        return has_started and step % self._validation_interval == 0

    def _validate(self) -> bool:
        """Score the model and save it. Return whether the run should stop."""
        step = self.loop.step
        self.process_group.broadcast_state(self.model)
        scores = self.validator.compute_scores(step, self._log)
        self._history.append(scores)
        is_comparable = self._best_scores and self.validator.selects_checkpoint
        if not is_comparable or scores["miou"] > self._best_scores["miou"]:
            self._best_scores = scores
        if self.validator.scenes is not None:
            curves = {f"val/{name}": scores[name] for name in MEAN_SCORE_NAMES}
            curves |= {f"iou/{name}": iou for name, iou in scores["iou"].items()}
            self._log.add_scalars(curves, step)
            self._log.write_message(
                f"Step {step} of {self.loop.step_count}: {format_scores(scores)}"
            )
        self._log.flush()
        self._update_metadata()
        self.loop.save_checkpoint()
        self._save_models()
        should_stop = False
        if self.on_validation and self.process_group.is_main:
            should_stop = _is_stop_request(self.on_validation(self.model.eval(), dict(scores)))
        self.model.train()
        return self.process_group.reduce_any(should_stop) or self._is_patience_exhausted()

    def _update_metadata(self) -> None:
        self.model.selection_scenes = ()
        self.loop.metadata = {
            "description": self.model.get_config().to_json(),
            "steps": self.loop.step_count,
            "best": self._best_scores,
            "history": self._history,
        }

    def _save_models(self) -> None:
        """Write the files that derive from the checkpoint, which a resumed run can rewrite."""
        if not self.process_group.is_main:
            return
        directory = self.output_directory
        if self._best_scores["step"] == self.loop.step:
            self.model.selection_scenes = self._selection_scenes
            self.model.save_pretrained(directory / "best", overwrite=self.overwrite_models)
            self.model.selection_scenes = ()
        if self.loop.step:
            self.model.save_pretrained(directory / "last", overwrite=self.overwrite_models)
        write_json(directory / SCORES_FILE, {"best": self._best_scores, "history": self._history})

    def _load_best_weights(self) -> None:
        if self._best_scores["step"] == self.loop.step:
            return
        self.process_group.wait_for_all()
        path = self.output_directory / "best" / "model.safetensors"
        if not path.exists():
            raise LFZooFileNotFoundError(
                f"{path} is missing, so the best weights, of step {self._best_scores['step']}, "
                f"are lost; the latest ones are in {self.output_directory / 'last'}"
            )
        self.model.load_state_dict(load_file(path))

    def _is_patience_exhausted(self) -> bool:
        best_step = self._best_scores["step"]
        stale_count = sum(scores["step"] > best_step for scores in self._history)
        is_finished = self.loop.step == self.loop.step_count
        if is_finished or stale_count < (self.recipe.patience or math.inf):
            return False
        self._log.write_message(f"Stopping early: no better score since step {best_step}")
        return True


def _is_stop_request(value: Any) -> bool:
    """Only a boolean counts, so that a callback may return what a logging call returned."""
    return (value.item() if getattr(value, "shape", None) in ((), (1,)) else value) is True

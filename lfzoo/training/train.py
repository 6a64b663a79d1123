"""`train`: from a model and labelled scenes to `output/best`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lfzoo.arguments import validate_integer
from lfzoo.core import LightFieldModel
from lfzoo.core.recipes import Loss, Recipe, find_recipe
from lfzoo.data import Augmentation, Scenes
from lfzoo.data.datasets import LightFieldDataset
from lfzoo.data.transforms import Transform
from lfzoo.errors import LFZooTypeError, LFZooValueError
from lfzoo.factory import is_saved_model
from lfzoo.training import inputs, settings
from lfzoo.training.batches import BatchShard, CropBatches, SampleStream
from lfzoo.training.distributed import ProcessGroup, join_process_group
from lfzoo.training.feature_batches import CachedFeatureBatches
from lfzoo.training.initialisation import initialise_classes
from lfzoo.training.logs import import_summary_writer
from lfzoo.training.loop import fork_seeded_rng
from lfzoo.training.objective import Objective, WeightedCrossEntropy, resolve_class_weights
from lfzoo.training.run_directory import CHECKPOINT_FILE, open_run_directory, validate_run_directory
from lfzoo.training.trainer import Trainer, ValidationCallback, check_resumable
from lfzoo.training.validation import Scores, Validator

# For these fields, None selects the recipe's value.
_REQUIRED_FIELDS = ("steps", "batch_size", "learning_rate", "crop", "precision")


def train(
    model: str | os.PathLike[str] | LightFieldModel,
    data: str | os.PathLike[str] | inputs.DatasetPair,
    output: str | os.PathLike[str],
    *,
    resume: bool = False,
    overwrite: bool = False,
    recipe: str | Recipe | None = None,
    pretrained: bool = False,
    pretrained_backbone: bool | str | os.PathLike[str] = True,
    init_from: str | os.PathLike[str] | None = None,
    options: dict[str, Any] | None = None,
    unfreeze: bool = False,
    class_names: Sequence[str] | None = None,
    transform: Transform | None = None,
    on_validation: ValidationCallback | None = None,
    grid: tuple[int, int] | None = None,
    centre: tuple[int, int] | None = None,
    orientation: str = "auto",
    disparity: str = "estimated",
    disparity_range: tuple[float, float] | None = None,
    accumulate: int = 1,
    device: str | None = None,
    workers: int | None = None,
    seed: int = 0,
    **changes: Any,
) -> Scores:
    """Train a model, and save the best weights to `output/best`.

    Args:
        model: A name for `create_model`, or a model, which is trained in place and ends with the
            best weights.
        data: A directory of scenes, or a pair `(training, validation)` of torch datasets whose
            items are `(lf, labels)`: `[U, V, 3, H, W]` and `[H, W]`. `validation` may be None.
        output: The run's directory, new or empty.
        resume: Continue the run in `output`, if there is one. More `steps` extend it.
        overwrite: Replace the run in `output`, or start among other files.
        recipe: A `Recipe` or its name; by default the model's `default_recipe`.
        pretrained: Start a named model from its published weights.
        pretrained_backbone: Otherwise, whether its backbone starts pretrained, or the path of the
            backbone's weights.
        init_from: A tag, a saved model or a checkpoint file, from which every tensor with a
            matching name and shape is loaded first; see `LightFieldModel.init_from`.
        options: A named model's options for `create_model`.
        unfreeze: Also train the frozen pretrained modules.
        class_names: The names of the labels; by default the data's, or else the model's.
        transform: A function from `lfzoo.data.Sample` to one of a fixed size, which replaces the
            recipe's augmentation.
        on_validation: Called with the model and its scores. Returning True stops the run.
        grid: The rows and columns of views, if a directory's file names do not state them.
        centre: The labelled view's row and column, if it is not the middle one.
        orientation: "auto", "keep", or the reordering of the views to undo.
        disparity: "estimated", or the scenes' stored maps: "authors" or "truth".
        disparity_range: The minimum and maximum disparity to search, in pixels per view step.
        accumulate: The number of micro-batches per batch, to save memory.
        device: By default CUDA, if it is available.
        workers: The number of threads that prefetch batches; by default up to four on a GPU.
        seed: Determines the new weights, the order of the scenes and the augmentation.
        **changes: Values for fields of the recipe, such as `steps`, `batch_size`,
            `learning_rate`, `crop`, `loss`, `class_weights` or `patience`.

    Returns:
        The validation scores of the best weights, as from `evaluate`, and their `step`.
        Without validation scenes, each score is None.

    Raises:
        FileExistsError: If `output` is not empty, and neither `resume` nor `overwrite` is set.
    """
    output_directory = Path(output).expanduser()
    seed = validate_integer("seed", seed, 0, 2**63 - 1)
    accumulate = validate_integer("accumulate", accumulate, 1)
    workers = None if workers is None else validate_integer("workers", workers, 0)
    for name, function in (("transform", transform), ("on_validation", on_validation)):
        if function is not None and not callable(function):
            raise LFZooTypeError(f"{name} must be callable, got {name}={function!r}")
    changes = {
        name: value
        for name, value in changes.items()
        if value is not None or name not in _REQUIRED_FIELDS
    }
    inputs.validate_recipe(find_recipe(recipe or "default").changed(**changes))
    import_summary_writer()

    with ExitStack() as stack:
        process_group = stack.enter_context(join_process_group(device))
        stack.enter_context(fork_seeded_rng(seed, process_group.device))
        stack.enter_context(torch.inference_mode(False))  # it enables gradients too
        validate_run_directory(output_directory, resume=resume, overwrite=overwrite)
        stored_settings = settings.read_run_settings(output_directory) if resume else {}
        if stored_settings:
            check_resumable(output_directory)
        process_group.wait_for_all()  # before the main process writes to the directory

        reader_options = {"grid": grid, "centre": centre, "orientation": orientation}
        splits = inputs.open_splits(data, class_names, stored_settings, **reader_options)
        model_name = None
        if isinstance(model, str | os.PathLike):
            model_name = os.fspath(model)
            has_weights = pretrained or is_saved_model(model)
            model = inputs.create_named_model(
                model, pretrained, pretrained_backbone, options or {}, stored_settings
            )
        elif pretrained or options or isinstance(pretrained_backbone, str | os.PathLike):
            raise LFZooValueError(
                "pretrained, pretrained_backbone and options apply only if model is a name; "
                "pass them to create_model"
            )
        inputs.validate_model(model)
        if init_from is not None:
            model.init_from(init_from, adopt_classes=True)
        scenes, validation_scenes = inputs.convert_to_scenes(
            splits, class_names or model.class_names
        )
        min_size, pixel_counts = inputs.validate_labels(scenes, validation_scenes, disparity)
        if not model.any_grid:
            scenes.views(0, model.views).require(model.views, model.architecture)
        if unfreeze:
            inputs.unfreeze_model(model)
        recipe = inputs.select_recipe(
            recipe, changes, model, (scenes, validation_scenes), min_size, stored_settings
        )
        loss = _select_loss(recipe, changes, scenes.class_names, pixel_counts)
        shard = BatchShard(
            recipe.batch_size, accumulate, process_group.world_size, process_group.rank
        )
        step_count = recipe.in_steps(recipe.steps, len(scenes))
        transform = transform or scenes.transform

        stack.callback(model.eval)
        objective = Objective(model, loss, disparity_range).to(process_group.device)
        samples = SampleStream(scenes, model, disparity, disparity_range, seed, not recipe.keep)
        is_resumed = bool(stored_settings) and (output_directory / CHECKPOINT_FILE).exists()
        initialise_classes(samples, recipe, is_resumed=is_resumed)
        batches: CropBatches | CachedFeatureBatches
        if recipe.keep:
            batches = CachedFeatureBatches(samples, recipe, shard, step_count, transform)
        else:
            augmentation = transform or Augmentation(
                recipe.crop_size(min_size), **recipe.augmentation
            )
            workers = _count_workers(scenes, process_group.device) if workers is None else workers
            batches = CropBatches(samples, recipe, shard, augmentation, workers)
        is_from_0_1 = stored_settings.get("migrated_from") == "0.1"
        trainer = Trainer(
            objective,
            recipe,
            batches,
            Validator(validation_scenes, samples, recipe.protocol, process_group),
            output_directory,
            process_group,
            on_validation,
            overwrite_models=overwrite or is_from_0_1,  # 0.1 wrote no manifests
        )

        all_scenes = [scenes] if validation_scenes is None else [scenes, validation_scenes]
        run_settings = {
            "format_version": settings.FORMAT_VERSION,
            "model": model_name,
            **settings.describe_model(model),
            "pretrained_backbone": bool(model_name and not has_weights and pretrained_backbone),
            **settings.describe_data(all_scenes),
            **settings.describe_recipe(recipe),
            "steps": step_count,
            "initialise_classes": recipe.initialise_classes,
            "init_from": None if init_from is None else os.fspath(init_from),
            "transform": settings.convert_to_json(transform),
            "centre": settings.convert_to_json(centre),
            "disparity": disparity,
            "disparity_range": settings.convert_to_json(disparity_range),
            "seed": seed,
        }
        if process_group.is_main:
            run_context = open_run_directory(
                output_directory,
                stored_settings | run_settings,
                stored_settings,
                overwrite=overwrite,
                find_differences=settings.find_differences,
            )
            stack.enter_context(run_context)
        if samples.caches_disparity:
            _precompute_disparity(samples, process_group)
        process_group.wait_for_all()
        is_data_verified = len(stored_settings.get("labels_or_views", ())) == len(all_scenes)
        return trainer.run(is_data_verified=is_data_verified)


def _select_loss(
    recipe: Recipe, changes: dict[str, Any], class_names: Sequence[str], pixel_counts: Tensor
) -> Loss | None:
    """Return the loss that replaces the model's own, if any."""
    if recipe.loss is not None and changes.get("class_weights") is not None:
        raise LFZooValueError("got both loss and class_weights; pass the weights to the loss")
    if recipe.loss is not None or recipe.class_weights is None:
        return recipe.loss
    return WeightedCrossEntropy(
        resolve_class_weights(recipe.class_weights, class_names, pixel_counts)
    )


def _count_workers(scenes: Scenes, device: torch.device) -> int:
    if device.type == "cpu":  # decoding would compete with training for the cores
        return 0
    return 4 if isinstance(scenes, LightFieldDataset) else 1  # a user's may not be thread-safe


def _precompute_disparity(samples: SampleStream, process_group: ProcessGroup) -> None:
    """Fill the disparity cache, so that the prefetching threads only read it."""
    scene_indices = process_group.get_local_indices(len(samples.scenes))
    for scene_index in tqdm(scene_indices, desc="disparity", disable=not process_group.is_main):
        samples.load_disparity(scene_index)

"""`lfzoo train`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from lfzoo.cli import common
from lfzoo.errors import LFZooValueError


def _create_recipe_option(help_text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(
        *names, help=help_text, metavar=metavar, rich_help_panel="Changes to the recipe"
    )


def _parse_class_weights(text: str) -> str | list[float] | dict[str, float]:
    if text == "balanced":
        return text
    entries = [entry.rpartition("=") for entry in text.split(",")]
    try:
        if all(name for name, _, _ in entries):
            return {name.strip(): float(weight) for name, _, weight in entries}
        return [float(weight) for weight in text.split(",")]
    except ValueError as error:
        raise LFZooValueError(
            f"--class-weights must be balanced, 1,2,0.5 or pole=3,sky=0.5, got {text!r}"
        ) from error


def _parse_recipe_assignments(assignments: list[str] | None) -> dict[str, Any]:
    changes = {}
    for assignment in assignments or []:
        name, separator, text = assignment.partition("=")
        if not separator:
            raise LFZooValueError(f"--set must be name=value, got {assignment!r}")
        try:
            changes[name] = json.loads(text)
        except ValueError:
            changes[name] = text
    return changes


def _format_run_summary(scores: dict[str, Any], output_directory: Path) -> str:
    location = f"load it as local-dir:{output_directory / 'best'}"
    if scores["miou"] is None:
        return f"Trained on every labelled scene, so there is no validation score; {location}"
    if not scores.get("split_selected_checkpoint", True):
        return (
            f"Validation mIoU {scores['miou']:.1f} on only {scores['pixel_coverage']:.1%} of the "
            f"pixels, which is optimistic and selected no checkpoint; {location}"
        )
    return f"Best validation mIoU {scores['miou']:.1f} at step {scores['step']}; {location}"


def _format_mean_summary(miou: dict[str, float | None], description: str) -> str:
    if miou["mean"] is None:
        return f"No validation score for {description}"
    deviation = "" if miou["deviation"] is None else f" ± {miou['deviation']:.1f}"
    return f"Validation mIoU {miou['mean']:.1f}{deviation} over {description}"


def train(
    data: common.Data,
    output: Annotated[Path, typer.Option(help="The run's directory, new or empty.")],
    model: common.Model = common.DEFAULT_MODEL,
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Start from the model's published weights.")
    ] = False,
    pretrained_backbone: Annotated[
        bool, typer.Option(help="Otherwise, whether the backbone starts pretrained.")
    ] = True,
    init_from: Annotated[
        str | None,
        typer.Option(help="Load every matching tensor of this tag, saved model or checkpoint."),
    ] = None,
    option: common.ModelOptions = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --output, if there is one.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run in --output.")
    ] = False,
    unfreeze: Annotated[
        bool, typer.Option("--unfreeze", help="Train a frozen backbone too.")
    ] = False,
    recipe: Annotated[
        str | None, typer.Option(help="A recipe's name. By default the model's own.")
    ] = None,
    steps: Annotated[
        int | None, _create_recipe_option("The step count. With --resume, more extend a run.")
    ] = None,
    batch_size: Annotated[
        int | None, _create_recipe_option("The total over all processes and micro-batches.")
    ] = None,
    learning_rate: Annotated[float | None, _create_recipe_option("The schedule's peak.")] = None,
    crop: Annotated[
        str | None,
        _create_recipe_option("The crop size, or one number for a square.", metavar="WIDTHxHEIGHT"),
    ] = None,
    precision: Annotated[
        str | None, _create_recipe_option("auto, float32, float16 or bfloat16.")
    ] = None,
    patience: Annotated[
        int | None, _create_recipe_option("Stop after this many validations without improvement.")
    ] = None,
    checkpoint_activations: Annotated[
        bool | None, _create_recipe_option("Trade time for memory. By default above 5 GB a batch.")
    ] = None,
    class_weights: Annotated[
        str | None, _create_recipe_option("balanced, or as in pole=3,sky=0.5.")
    ] = None,
    recipe_assignments: Annotated[
        list[str] | None,
        _create_recipe_option(
            "Any other field, as in validate_every=50; repeatable.", "--set", metavar="NAME=VALUE"
        ),
    ] = None,
    fold_count: Annotated[
        int | None, typer.Option("--folds", help="Cross-validate with this many folds.")
    ] = None,
    seed_count: Annotated[
        int | None,
        typer.Option("--seeds", min=1, help="Train with this many seeds, which compare averages."),
    ] = None,
    accumulate: Annotated[
        int, typer.Option(help="Split each batch into this many micro-batches, to save memory.")
    ] = 1,
    grid: common.Grid = None,
    centre: common.Centre = None,
    orientation: common.Orientation = "auto",
    disparity: common.Disparity = "estimated",
    disparity_range: common.DisparityRange = None,
    workers: Annotated[int | None, typer.Option(min=0, help="Threads that prefetch.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The random seed; with --seeds, the first.")] = 0,
    device: common.Device = None,
) -> None:
    """Train or fine-tune a model. Under torchrun it uses several GPUs."""
    from lfzoo import training

    if fold_count is not None and seed_count is not None:
        raise LFZooValueError("--folds and --seeds are mutually exclusive, got both")
    keywords: dict[str, Any] = {
        "pretrained": pretrained,
        "pretrained_backbone": pretrained_backbone,
        "init_from": init_from,
        "options": common.parse_model_options(option),
        "resume": resume,
        "overwrite": overwrite,
        "unfreeze": unfreeze,
        "recipe": recipe,
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "precision": precision,
        "patience": patience,
        "checkpoint_activations": checkpoint_activations,
        "accumulate": accumulate,
        "grid": common.parse_grid(grid),
        "centre": common.parse_centre(centre),
        "orientation": orientation,
        "disparity": disparity,
        "disparity_range": common.parse_disparity_range(disparity_range),
        "workers": workers,
        "seed": seed,
        "device": device,
    }
    if class_weights is not None:
        keywords["class_weights"] = _parse_class_weights(class_weights)
    if crop is not None:
        keywords["crop"] = int(crop) if crop.isdecimal() else common.parse_size(crop, "--crop")
    keywords = {name: value for name, value in keywords.items() if value is not None}
    keywords |= _parse_recipe_assignments(recipe_assignments)

    if fold_count is not None:
        miou = training.cross_validate(model, data, output, fold_count, **keywords)["miou"]
        summary = _format_mean_summary(miou, f"{fold_count} folds; see {output / 'folds.json'}")
    elif seed_count is not None:
        miou = training.train_seeds(model, data, output, seed_count, **keywords)["miou"]
        summary = _format_mean_summary(miou, f"{seed_count} seeds; see {output / 'seeds.json'}")
    else:
        summary = _format_run_summary(training.train(model, data, output, **keywords), output)
    if os.environ.get("RANK", "0") == "0":
        typer.echo(summary)

"""Experiments of several runs: one for each cross-validation fold, or one for each seed."""

import copy
import json
import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset, Subset

from lfzoo.arguments import validate_integer
from lfzoo.core import LightFieldModel
from lfzoo.data import open_dataset
from lfzoo.evaluation.selection import SEEDS_FILE
from lfzoo.training.distributed import ProcessGroup, join_process_group
from lfzoo.training.inputs import DatasetPair
from lfzoo.training.run_directory import (
    SCORES_FILE,
    Settings,
    open_run_directory,
    read_settings,
    validate_run_directory,
    write_json,
)
from lfzoo.training.settings import FORMAT_VERSION
from lfzoo.training.train import train
from lfzoo.training.validation import MEAN_SCORE_NAMES, Scores


def cross_validate(
    model: str | LightFieldModel,
    data: str | os.PathLike[str] | Dataset[Any],
    output: str | os.PathLike[str],
    folds: int = 5,
    **options: Any,
) -> dict[str, Any]:
    """Train once for each fold, on the scenes of the other folds.

    Args:
        model: A name for `create_model`, or a model, of which each fold trains a copy.
        data: A directory, whose training and validation scenes are pooled, or one torch dataset.
        output: The directory for `folds.json` and for each fold's run, `fold1` and so on.
        folds: The number of folds. Scene `i` validates in fold `i % folds`.
        **options: As for `train`, including `resume` and `overwrite`.

    Returns:
        The `mean` and standard `deviation` over the folds of `miou`, `edge_miou`, `macc`, `acc`
        and each class's `iou`, and under `folds` each fold's scores. They are those of each run's
        last step, because the scored scenes select its best step.
    """
    output_directory = Path(output).expanduser()
    stored_settings = read_settings(output_directory, "folds") if options.get("resume") else {}
    dataset: Any = data
    if isinstance(data, str | os.PathLike):
        reader_keys = options.keys() & {"class_names", "grid", "centre", "orientation"}
        reader_options = {key: options.pop(key) for key in reader_keys}
        dataset = open_dataset(Path(data), "train+val", **reader_options)
        if stored_settings and "format_version" not in stored_settings:  # the scene order of 0.2
            dataset = dataset.open_split("train+val", by_position=True)
    fold_count = validate_integer("folds", folds, 2, len(dataset))
    settings = {**(stored_settings or {"format_version": FORMAT_VERSION}), "folds": fold_count}

    with _open_experiment(output_directory, settings, stored_settings, options) as process_group:
        fold_scores = []
        for fold_index in range(fold_count):
            indices = range(len(dataset))
            training_set = Subset(dataset, [i for i in indices if i % fold_count != fold_index])
            validation_set = Subset(dataset, list(indices[fold_index::fold_count]))
            run_directory = output_directory / f"fold{fold_index + 1}"
            train(copy.deepcopy(model), (training_set, validation_set), run_directory, **options)
            process_group.wait_for_all()
            scores = json.loads((run_directory / SCORES_FILE).read_bytes())["history"][-1]
            fold_scores.append({**scores, "split_selected_checkpoint": False})
        summary = {**_summarise_scores(fold_scores), "folds": fold_scores}
        if process_group.is_main:
            write_json(output_directory / "folds.json", summary)
    return summary


def train_seeds(
    model: str | os.PathLike[str] | LightFieldModel,
    data: str | os.PathLike[str] | DatasetPair,
    output: str | os.PathLike[str],
    seed_count: int = 3,
    *,
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """Train once for each of several seeds. `compare` averages the runs in `output` as one row.

    Args:
        model: A name for `create_model`, or a model, of which each run trains a copy.
        data: As for `train`.
        output: The directory for `seeds.json` and for each seed's run, `seed0` and so on.
        seed_count: The number of runs. With `resume=True`, a higher count adds runs.
        seed: The first seed.
        **options: As for `train`, including `resume` and `overwrite`.

    Returns:
        The `mean` and standard `deviation` over the runs of `miou`, `edge_miou`, `macc`, `acc`
        and each class's `iou`; the `runs`' directory names; and under `seeds` their scores.
    """
    output_directory = Path(output).expanduser()
    first_seed = validate_integer("seed", seed, 0)
    seeds = range(first_seed, first_seed + validate_integer("seed_count", seed_count, 1))
    stored_settings = read_settings(output_directory, "first_seed") if options.get("resume") else {}
    settings = {"format_version": FORMAT_VERSION, "first_seed": first_seed}

    with _open_experiment(output_directory, settings, stored_settings, options) as process_group:
        run_names = [f"seed{run_seed}" for run_seed in seeds]
        seed_scores = [
            train(copy.deepcopy(model), data, output_directory / name, seed=run_seed, **options)
            for name, run_seed in zip(run_names, seeds, strict=True)
        ]
        summary = {"runs": run_names, **_summarise_scores(seed_scores), "seeds": seed_scores}
        if process_group.is_main:
            write_json(output_directory / SEEDS_FILE, summary)
    return summary


@contextmanager
def _open_experiment(
    directory: Path, settings: Settings, stored_settings: Settings, train_options: dict[str, Any]
) -> Iterator[ProcessGroup]:
    """Join the process group, and lock the runs' parent directory in the main process."""
    overwrite = train_options.get("overwrite", False)
    with join_process_group(train_options.get("device")) as process_group, ExitStack() as stack:
        if process_group.is_main:
            resume = train_options.get("resume", False)
            validate_run_directory(directory, resume=resume, overwrite=overwrite)
            stack.enter_context(
                open_run_directory(directory, settings, stored_settings, overwrite=overwrite)
            )
        yield process_group


def _summarise_scores(run_scores: Sequence[Scores]) -> dict[str, Any]:
    summary: dict[str, Any] = {
        name: _compute_mean_and_std([scores[name] for scores in run_scores])
        for name in MEAN_SCORE_NAMES
    }
    summary["iou"] = {
        name: _compute_mean_and_std([scores["iou"][name] for scores in run_scores])
        for name in run_scores[0]["iou"]
    }
    return summary


def _compute_mean_and_std(values: list[float | None]) -> dict[str, float | None]:
    valid_values = [value for value in values if value is not None]
    return {
        "mean": statistics.mean(valid_values) if valid_values else None,
        "deviation": statistics.stdev(valid_values) if len(valid_values) > 1 else None,
    }

"""`compare`: several models on one split, as tables and a figure for a paper."""

import json
import os
import statistics
import time
from collections.abc import Container, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count
from tqdm.auto import tqdm

from lfzoo.arguments import validate_integer
from lfzoo.core import LightFieldModel
from lfzoo.core.precision import select_device
from lfzoo.data.base import Scenes, as_scenes
from lfzoo.data.datasets import LightFieldDataset
from lfzoo.data.transforms import Sample
from lfzoo.errors import LFZooError, LFZooValueError, format_truncated_list
from lfzoo.evaluation.class_mapping import ClassMap, Scorer
from lfzoo.evaluation.evaluate import (
    DataSource,
    describe_model,
    describe_scenes,
    open_scenes,
    read_sample,
)
from lfzoo.evaluation.plots import plot_comparison, require_matplotlib
from lfzoo.evaluation.selection import detect_selection_overlap, list_seed_runs
from lfzoo.evaluation.tables import format_csv, format_latex, format_markdown
from lfzoo.factory import create_model
from lfzoo.io.atomic import check_replaceable, write_directory
from lfzoo.ops.views import CENTRE, Views, to_uint8

type ModelSource = LightFieldModel | str | os.PathLike[str]

_OUTPUT_TYPE = "comparison"
_FIGURE_FILE = "figure.png"
_TEXT_FORMATTERS = {
    "table.md": format_markdown,
    "table.csv": format_csv,
    "table.tex": format_latex,
    "scores.json": lambda comparison: json.dumps(comparison, indent=2) + "\n",
}


def _describe_source(source: ModelSource) -> str:
    return describe_model(source) if isinstance(source, LightFieldModel) else os.fspath(source)


def get_unique_name(name: str, used_names: Container[str]) -> str:
    """Return `name`, with a numeric suffix if it is in use.

    Args:
        name: A row's default name.
        used_names: The names of the other rows.
    """
    unique_name, suffix = name, 1
    while unique_name in used_names:
        suffix += 1
        unique_name = f"{name} ({suffix})"
    return unique_name


def _list_sources(source: ModelSource | Sequence[ModelSource]) -> list[ModelSource]:
    return [source] if isinstance(source, str | os.PathLike | LightFieldModel) else list(source)


def _list_seeds(source: ModelSource) -> Sequence[ModelSource]:
    return [source] if isinstance(source, LightFieldModel) else list_seed_runs(source) or [source]


def _group_rows(
    row_sources: Sequence[ModelSource] | Mapping[str, ModelSource | Sequence[ModelSource]],
) -> dict[str, list[ModelSource]]:
    """Return each row's seeds. Only a dict or a `train --seeds` directory groups models."""
    rows: dict[str, list[ModelSource]] = {}
    if isinstance(row_sources, Mapping):
        for name, group in row_sources.items():
            rows[str(name)] = [seed for item in _list_sources(group) for seed in _list_seeds(item)]
    else:
        for source in _list_sources(row_sources):
            rows[get_unique_name(_describe_source(source), rows)] = list(_list_seeds(source))
    if not rows or not all(rows.values()):
        raise LFZooValueError("models must contain at least one model for each row, got none")
    for name, seeds in rows.items():
        if len(set(seeds)) < len(seeds):
            raise LFZooValueError(f"the row {name!r} has one model twice, expected distinct seeds")
    return rows


def count_flops(model: LightFieldModel, sample: Sample, options: Mapping[str, Any]) -> int:
    """Return twice the multiply-adds of the convolutions, matrix products and attention.

    Args:
        model: The model, not prepared for inference.
        sample: The scene to predict.
        options: For `model.predict`.
    """

    def count_attention_flops(
        query_shape: Any, key_shape: Any, value_shape: Any, *args: Any, **kwargs: Any
    ) -> int:
        return int(sdpa_flop_count(query_shape, key_shape, value_shape))

    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: count_attention_flops}
    with ExitStack() as stack:
        # A layer with a hook is not optimised for inference, so the count is the architecture's.
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(lambda *args: None))
        counter = stack.enter_context(FlopCounterMode(display=False, custom_mapping=formulas))
        model.predict(sample.views, disparity=sample.disparity, **options)
    return counter.get_total_flops()


def _remove_other_views(model: LightFieldModel, sample: Sample) -> Sample:
    """Return the centre view only, repeated at disparity 0 if the model needs its full grid."""
    centre = sample.views.among([CENTRE])
    if model.any_grid:
        return Sample(centre, sample.labels)
    offsets = sample.views.offsets
    views = Views(centre.pixels.expand(-1, len(offsets), -1, -1, -1), offsets)
    return Sample(views, sample.labels, torch.zeros(centre.size) if model.takes_disparity else None)


class _Entry:
    """One model of a comparison, and its measurements."""

    def __init__(
        self,
        name: str,
        model: LightFieldModel,
        scenes: Scenes,
        class_map: ClassMap | None,
        centre_alone: bool,
        options: Mapping[str, Any],
    ) -> None:
        self.name = name
        self.model = model
        self.options = options
        protocol = options.get("protocol", "default")
        try:
            self.offsets = model.views_to_read(protocol)
            self.scorer = Scorer(model, scenes, class_map, protocol)
        except LFZooError as error:
            raise type(error)(f"{name}: {error}") from error
        self.centre_scorer = None
        if centre_alone and set(model.views) != {CENTRE} and len(scenes.offsets) > 1:
            self.centre_scorer = Scorer(model, scenes, class_map, protocol)
        self.prepared_model = model.prepared()
        self.flops: int | None = None
        self.durations: list[float] = []

    def score_sample(self, sample: Sample) -> Tensor:
        """Score a scene whose labels are from `self.scorer.scenes`, and return the prediction."""
        if self.flops is None:
            self.flops = count_flops(self.model, sample, self.options)
        predict = self.prepared_model.predict
        start = time.perf_counter()
        result = predict(sample.views, disparity=sample.disparity, **self.options)
        self.durations.append(time.perf_counter() - start)  # downloading the labels synchronised
        self.scorer.add_result(result, sample.labels)
        if self.centre_scorer:
            centre = _remove_other_views(self.model, sample)
            centre_result = predict(centre.views, disparity=centre.disparity, **self.options)
            self.centre_scorer.add_result(centre_result, sample.labels)
        return self.scorer.map_labels(result.labels).byte()

    def compute_scores(self, class_mask: Tensor) -> dict[str, Any]:
        scores = self.scorer.compute_scores(class_mask)
        centre_miou, gain = None, None
        if self.centre_scorer:
            centre_miou = self.centre_scorer.compute_scores(class_mask)["miou"]
            gain = scores["miou"] - centre_miou
        return {
            "model": self.name,
            **scores,
            "centre_miou": centre_miou,
            "gain": gain,
            "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            "flops": self.flops,
            "seconds": statistics.median(self.durations[1:] or self.durations),
        }


def _validate_data_classes(source: DataSource, loaded_models: Sequence[LightFieldModel]) -> None:
    """Raise if the meaning of the labels would depend on which model is first."""
    model_classes = {tuple(model.class_names) for model in loaded_models}
    if isinstance(source, str | Path) or len(model_classes) == 1:
        return
    if len({as_scenes(source, names).class_names for names in model_classes}) > 1:
        raise LFZooValueError(
            "data has no class_names, and the models' class_names differ, so its labels are "
            "ambiguous; pass lfzoo.data.as_scenes(data, class_names)"
        )


def _validate_scored_classes(model_entries: Sequence[_Entry]) -> None:
    first, *others = model_entries
    for entry in others:
        if difference := set(entry.scorer.excluded_classes) ^ set(first.scorer.excluded_classes):
            raise LFZooValueError(
                f"only one of {first.name} and {entry.name} predicts "
                f"{format_truncated_list(sorted(difference))}, so their scores cannot be "
                "compared; exclude those classes with class_map={name: None} or --map NAME="
            )


def _compute_class_mask(model_entries: Sequence[_Entry]) -> Tensor:
    """Return the classes of every mean, `[2, C]`, which no model's predictions affect."""
    confusions = [entry.scorer.confusion for entry in model_entries]
    masks = [(item.counts.sum(2) > 0) | item.empty_classes_count for item in confusions]
    return torch.stack(masks).all(0)


def _describe_device(device: torch.device) -> str:
    if device.type != "cpu":
        return str(device)
    thread_count = torch.get_num_threads()
    return "1 CPU thread" if thread_count == 1 else f"{thread_count} CPU threads"


def compare(
    models: Sequence[ModelSource] | Mapping[str, ModelSource | Sequence[ModelSource]],
    data: DataSource,
    output: str | Path | None = None,
    split: str = "val",
    *,
    class_map: ClassMap | None = None,
    centre_alone: bool = True,
    pictures: int = 4,
    disparity: str = "estimated",
    device: str | None = None,
    model_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score several models on one split. Every mean is over the classes of the ground truth.

    Args:
        models: Models, names or directories, one for each row. A dict names the rows, and may
            map a name to a list of seeds, which are averaged. So are the runs in a directory of
            `train --seeds`.
        data: As for `evaluate`.
        output: A directory for `table.md`, `table.csv`, `table.tex`, `figure.png` and
            `scores.json`.
        split: The split of a directory.
        class_map: As for `evaluate`.
        centre_alone: Also score each light-field model on the centre view only.
        pictures: How many evenly spaced scenes the figure shows. 0 omits the figure, which needs
            the `train` extra.
        disparity: As for `evaluate`.
        device: For the models that are passed by name. By default CUDA if it is available.
        model_options: Keywords of `create_model`, for the models that are passed by name.
        overwrite: Also replace files that lfzoo did not write, or that were edited.
        **options: As for `evaluate`.

    Returns:
        The content of `scores.json`. `rows` maps each row's name to the scores of its seeds.
    """
    figure_scene_count = validate_integer("pictures", pictures, 0) if output is not None else 0
    sources = _group_rows(models)
    if figure_scene_count:
        require_matplotlib()
    if output is not None:
        names = [*_TEXT_FORMATTERS, _FIGURE_FILE] if figure_scene_count else _TEXT_FORMATTERS
        check_replaceable(output, _OUTPUT_TYPE, names, overwrite=overwrite)

    def load_model(source: ModelSource) -> LightFieldModel:
        if isinstance(source, LightFieldModel):
            return source
        return create_model(source, True, **(model_options or {})).to(select_device(device))

    loaded = {source: load_model(source) for seeds in sources.values() for source in seeds}
    loaded_models = list(loaded.values())
    _validate_data_classes(data, loaded_models)
    scenes = open_scenes(data, split, loaded_models[0].class_names, disparity, options)
    if not scenes.labelled:
        raise LFZooValueError(f"{scenes} has no labels to score; pass another split")
    entries = {
        source: _Entry(_describe_source(source), model, scenes, class_map, centre_alone, options)
        for source, model in loaded.items()
    }
    entry_list = list(entries.values())
    _validate_scored_classes(entry_list)
    first_scorer = entry_list[0].scorer

    offsets = None
    if all(entry.offsets is not None for entry in entry_list):
        offsets = sorted({offset for entry in entry_list for offset in entry.offsets or ()})
    # Protocols may score against different label files of a scene.
    has_label_files = isinstance(scenes, LightFieldDataset) and not scenes.transform
    figure_indices = np.linspace(0, len(scenes) - 1, figure_scene_count).round()
    figure_rows = []
    # Each scene is decoded once for all models. Prefetching would distort their timings.
    for index in tqdm(range(len(scenes)), desc="comparing"):
        sample = read_sample(first_scorer.scenes, index, offsets, disparity)
        predicted = {}
        for source, entry in entries.items():
            labels = entry.scorer.scenes.labels(index) if has_label_files else sample.labels
            predicted[source] = entry.score_sample(replace(sample, labels=labels))
        if index in figure_indices:
            label_maps = [sample.labels, *(predicted[seeds[0]] for seeds in sources.values())]
            figure_rows.append((to_uint8(sample.views.centre[0]).clone(), label_maps))

    class_mask = _compute_class_mask(entry_list)
    overlaps = detect_selection_overlap(loaded_models, scenes)
    scores = {
        source: {**entry.compute_scores(class_mask), "split_selected_checkpoint": overlap}
        for (source, entry), overlap in zip(entries.items(), overlaps, strict=True)
    }
    device_names = {_describe_device(model.device) for model in loaded_models}
    comparison = {
        **describe_scenes(scenes, first_scorer),
        "device": ", ".join(sorted(device_names)),
        "rows": {name: [scores[seed] for seed in seeds] for name, seeds in sources.items()},
    }
    if output is not None:
        with write_directory(output, _OUTPUT_TYPE, overwrite=overwrite) as directory:
            for name, format_text in _TEXT_FORMATTERS.items():
                (directory / name).write_bytes(format_text(comparison).encode(errors="replace"))
            if figure_rows:
                class_names, colours = first_scorer.scenes.class_names, first_scorer.scenes.colours
                path = directory / _FIGURE_FILE
                plot_comparison(figure_rows, list(sources), class_names, colours, path)
    return comparison

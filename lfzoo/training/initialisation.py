"""Give a pretrained model the data's classes, starting from the classes that it already knows.

A model with `supports_adapter`, such as LF-Prism, offers `add_adapter()`, `class_adapter` and
`create_adapter_sampler(maps)`; see `adapter_fit`. Any other model gets averaged classifier rows.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from lfzoo.classes import IGNORE, create_palette, match_names
from lfzoo.core import LightFieldModel
from lfzoo.core.recipes import Recipe
from lfzoo.data import Scenes
from lfzoo.data.transforms import Sample
from lfzoo.training.adapter_fit import (
    compute_adapter_logits,
    compute_class_penalties,
    estimate_class_mixture,
    fit_probes,
)
from lfzoo.training.batches import SampleStream
from lfzoo.training.feature_batches import FrozenEncoder
from lfzoo.training.feature_cache import Features
from lfzoo.training.objective import resolve_class_weights
from lfzoo.training.stroke_propagation import propagate_probabilities
from lfzoo.training.validation import MIN_DENSE_COVERAGE

_TOTAL_PIXEL_COUNT = 40_000
_STROKE_PIXEL_COUNT = 1000
_SURFACE_PIXEL_COUNT = 1600
_MAX_ROW_SCENE_COUNT = 8


def uses_adapter(model: LightFieldModel, recipe: Recipe) -> bool:
    """Return whether `initialise_classes` fits an adapter."""
    is_supported = recipe.keep is not None and getattr(model, "supports_adapter", False)
    return is_supported and recipe.initialise_classes and model.origin is not None


def initialise_classes(samples: SampleStream, recipe: Recipe, *, is_resumed: bool) -> None:
    """Give the model of `samples` the data's classes, in the best way that it supports.

    Args:
        samples: The training samples.
        recipe: Its `initialise_classes` enables the use of the pretrained classes.
        is_resumed: Whether a checkpoint will replace the weights, so that only shapes matter.
    """
    model: Any = samples.model
    if uses_adapter(model, recipe) and is_resumed:
        model.add_adapter()
    if is_resumed or model.origin is None or not recipe.initialise_classes:
        _adopt_classes(model, samples.scenes)
    elif uses_adapter(model, recipe):
        _initialise_adapter(samples, recipe)
    else:
        _initialise_classifier_rows(samples)


def _adopt_classes(model: LightFieldModel, scenes: Scenes) -> None:
    """Set the model's classes and colours to those of `scenes`. New classes get random rows."""
    has_custom_colours = list(scenes.colours) != create_palette(scenes.class_names)
    model.set_classes(scenes.class_names, scenes.colours if has_custom_colours else None)


@torch.no_grad()
def _initialise_classifier_rows(samples: SampleStream) -> None:
    """Adopt the data's classes. A new class's rows average those of the classes under its labels.

    It suits any model, but only approximates a union of classes.
    """
    model = samples.model.eval()
    class_names = samples.scenes.class_names
    source_indices = match_names(class_names, model.class_names)
    if None not in source_indices:
        _adopt_classes(model, samples.scenes)
        return
    counts = torch.zeros(len(class_names), model.num_classes, device=model.device)
    prepared_model = model.prepared()
    for sample in _load_scenes(samples, _MAX_ROW_SCENE_COUNT):
        disparity = None if sample.disparity is None else sample.disparity[None].to(model.device)
        logits = prepared_model(sample.views.to(model.device), disparity)[0]
        labels = sample.labels.to(model.device)
        is_labelled = labels != IGNORE
        counts.index_add_(0, labels[is_labelled], logits.softmax(0)[:, is_labelled].T)
    is_new = torch.tensor([index is None for index in source_indices], device=model.device)
    is_new &= counts.sum(1) > 0
    row_weights = F.normalize(counts[is_new], p=1, dim=1)
    source_state = {
        layer: {name: parameter.clone() for name, parameter in layer.named_parameters()}
        for layer in model.classifiers()
    }
    _adopt_classes(model, samples.scenes)
    for layer, source_parameters in source_state.items():
        for name, parameter in layer.named_parameters():
            parameter[is_new] = torch.tensordot(row_weights, source_parameters[name], dims=1)


@torch.no_grad()
def _initialise_adapter(samples: SampleStream, recipe: Recipe) -> None:
    """Add an adapter for the data's classes, and fit it to the labels.

    An adapter that already has these classes is refined; one with other classes is replaced.
    """
    model: Any = samples.model.eval()
    class_names = samples.scenes.class_names
    is_refined = model.class_adapter is not None and model.class_names == class_names
    source_names = model.class_names if model.class_adapter is None else ()
    model.add_adapter()
    _adopt_classes(model, samples.scenes)

    labelled_pixels, stroke_scenes = _sample_pixels(samples, recipe.precision)
    labels = labelled_pixels["labels"]

    def compute_pixel_weights(pixel_labels: Tensor) -> Tensor:
        counts = pixel_labels.bincount(minlength=len(class_names))
        class_weights = {} if recipe.class_weights is None else recipe.class_weights
        weights = resolve_class_weights(class_weights, class_names, counts)
        return F.normalize(weights[pixel_labels], p=1, dim=0)

    pixel_weights = compute_pixel_weights(labels)
    adapter = copy.deepcopy(model.class_adapter).cpu()
    if not is_refined:
        for parameter in adapter.parameters():
            parameter.zero_()
        matching_indices = match_names(class_names, source_names)
        mixture = estimate_class_mixture(
            labelled_pixels["mixer"], labels, pixel_weights, matching_indices
        )
        adapter.mixer.weight.copy_(mixture.log()[..., None, None])
    penalties = compute_class_penalties(compute_adapter_logits(adapter, labelled_pixels), labels)

    if stroke_scenes:
        stroke_adapter = copy.deepcopy(adapter)
        fit_probes(stroke_adapter, labelled_pixels, pixel_weights, penalties)
        surfaces = _concatenate([_label_surfaces(stroke_adapter, x) for x in stroke_scenes])
        labelled_pixels = _concatenate([labelled_pixels, surfaces])
        pixel_weights = torch.cat([pixel_weights, compute_pixel_weights(surfaces["labels"])]) / 2
    fit_probes(adapter, labelled_pixels, pixel_weights, penalties)
    model.class_adapter.load_state_dict(adapter.state_dict())


def _sample_pixels(samples: SampleStream, precision: str) -> tuple[Features, list[Features]]:
    """Encode each scene once, and return the adapter's inputs at random pixels.

    Returns:
        The labelled pixels of all scenes with their `labels`, and for each scene that has only
        strokes, pixels from anywhere in it.
    """
    model: Any = samples.model
    encode = FrozenEncoder(samples, precision)
    scene_count = len(samples.scenes)
    pixel_count = math.ceil(_TOTAL_PIXEL_COUNT / max(4, scene_count))
    labelled_pixels = []
    stroke_scenes = []
    for sample in _load_scenes(samples, scene_count):
        sample_inputs = model.create_adapter_sampler(encode(sample))
        positions = (sample.labels != IGNORE).nonzero()
        max_count = pixel_count
        if len(positions) < MIN_DENSE_COVERAGE * sample.labels.numel():
            max_count = min(pixel_count, _STROKE_PIXEL_COUNT)
            surface_count = min(pixel_count, _SURFACE_PIXEL_COUNT)
            stroke_scenes.append(sample_inputs(torch.rand(surface_count, 2) * (1 - 1e-6)))
        positions = positions[torch.randperm(len(positions))[:max_count]]
        inputs = sample_inputs((positions + 0.5) / torch.tensor(sample.labels.shape))
        labelled_pixels.append({**inputs, "labels": sample.labels[*positions.T]})
    return _concatenate(labelled_pixels), stroke_scenes


def _label_surfaces(adapter: Any, pixels: Features) -> Features:
    """Return those of a scene's `pixels` that propagation labels, with their `labels`."""
    probabilities = compute_adapter_logits(adapter, pixels).softmax(1)
    labels = propagate_probabilities(probabilities, pixels["patches"], pixels["disparity"])
    is_labelled = labels != IGNORE
    return {name: values[is_labelled] for name, values in {**pixels, "labels": labels}.items()}


def _concatenate(pixel_sets: list[Features]) -> Features:
    return {name: torch.cat([pixels[name] for pixels in pixel_sets]) for name in pixel_sets[0]}


def _load_scenes(samples: SampleStream, max_scene_count: int) -> Iterator[Sample]:
    """Yield the first epoch's samples, without augmentation."""
    sample_indices = range(min(max_scene_count, len(samples.scenes)))
    for sample_index in tqdm(sample_indices, desc="initialising classes"):
        yield samples.load_sample(sample_index, samples.offsets, None)

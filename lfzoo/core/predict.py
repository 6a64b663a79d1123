"""`model.predict`: for one light field, a list or a stream."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from lfzoo.core.network import LightFieldNetwork
from lfzoo.core.predict_options import PredictOptions
from lfzoo.core.predictor import Predictor, RunningBatch, UploadedScene
from lfzoo.core.prepared_cache import PreparedModelCache
from lfzoo.errors import LFZooError, LFZooTypeError, LFZooValueError
from lfzoo.io.prefetch import read_ahead, select_worker_count
from lfzoo.io.reader import LightFieldSource, LoadedViews, has_multiple_scenes
from lfzoo.results.segmentation import Segmentation

__all__ = ["PredictOptions", "predict"]


def predict(
    model: LightFieldNetwork, cache: PreparedModelCache, lf: Any, options: PredictOptions
) -> Segmentation | list[Segmentation] | Iterator[Segmentation | LFZooError]:
    """Implement `LightFieldModel.predict`.

    Args:
        model: In any mode, on any device.
        cache: The cache of its inference copy.
        lf: One light field, or an iterable of them.
        options: Not yet validated.
    """
    predictor = Predictor(model, cache, options)
    is_stream = options.get("stream", False)
    if isinstance(lf, Iterator) and not is_stream:
        lf = [_copy_if_array(source) for source in lf]  # a generator may reuse its buffer

    if not is_stream and not _is_collection(lf, options.get("grid")):
        scene = predictor.upload_scene(predictor.read_scene(lf))
        return predictor.finish_batch(predictor.start_batch([scene]))[0]

    if options.get("disparity") is not None:
        raise LFZooValueError("disparity belongs to one light field; call predict for each")
    if not is_stream:
        return _predict_list(predictor, list(lf))
    if not isinstance(lf, Iterable) or _is_path(lf) or getattr(lf, "ndim", 6) != 6:
        raise LFZooTypeError(
            f"stream=True needs an iterable of light fields, got one {type(lf).__name__}; "
            "wrap a single light field in a list"
        )
    return _predict_stream(predictor, lf, options.get("return_exceptions", False))


def _predict_list(predictor: Predictor, sources: Sequence[LightFieldSource]) -> list[Segmentation]:
    """Run consecutive light fields of one shape in batches."""
    scenes = (predictor.upload_scene(load()) for load in _iterate_loaders(predictor, sources))
    results = []
    for (size, *_), group in itertools.groupby(scenes, UploadedScene.get_batch_key):
        for batch in itertools.batched(group, predictor.select_batch_size(size)):
            running_batch = predictor.start_batch(batch, len(batch) / len(sources))
            results += predictor.finish_batch(running_batch)
    return results


def _predict_stream(
    predictor: Predictor, sources: Iterable[LightFieldSource], return_exceptions: bool
) -> Iterator[Segmentation | LFZooError]:
    """Yield results in order. An error is raised only after the results that precede it."""
    source_errors: list[Exception] = []

    def iterate_sources() -> Iterator[LightFieldSource]:
        try:
            yield from sources
        except Exception as error:
            source_errors.append(error)

    for result in _run_pipeline(predictor, iterate_sources()):
        if isinstance(result, LFZooError) and not return_exceptions:
            raise result
        yield result
    if source_errors:
        raise source_errors[0]


def _run_pipeline(
    predictor: Predictor, sources: Iterable[LightFieldSource]
) -> Iterator[Segmentation | LFZooError]:
    """Read and upload each light field while a GPU computes the previous one."""
    upload = _forward_errors(lambda load: predictor.upload_scene(load()))
    start = _forward_errors(lambda scene: predictor.start_batch([scene]))
    finish = _forward_errors(lambda batch: predictor.finish_batch(batch)[0])

    scenes = map(upload, _iterate_loaders(predictor, sources))
    if predictor.device.type == "cpu":
        yield from map(finish, map(start, scenes))
        return
    running_batch: RunningBatch | LFZooError | None = None
    for scene in scenes:
        previous_results = [] if running_batch is None else [finish(running_batch)]
        running_batch = start(scene)
        yield from previous_results
    if running_batch is not None:
        yield finish(running_batch)


def _forward_errors[Output](
    stage_function: Callable[[Any], Output],
) -> Callable[[Any], Output | LFZooError]:
    """Wrap a pipeline stage, so that it returns an `LFZooError` that it raises or receives."""

    def run_stage(value: Any) -> Output | LFZooError:
        try:
            return value if isinstance(value, LFZooError) else stage_function(value)
        except LFZooError as error:
            return error

    return run_stage


def _iterate_loaders(
    predictor: Predictor, sources: Iterable[LightFieldSource]
) -> Iterator[Callable[[], LoadedViews]]:
    """Yield a function that returns the views of each source. Only files are read ahead."""
    worker_count = select_worker_count(predictor.device.type)
    for are_paths, group in itertools.groupby(sources, _is_path):
        if are_paths:
            futures = read_ahead(predictor.read_scene, group, worker_count)
            yield from (future.result for future in futures)
        else:  # a camera may overwrite this frame when the next one is requested
            yield from (partial(predictor.read_scene, source) for source in group)


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_collection(source: object, grid: tuple[int, int] | None) -> bool:
    is_batch = isinstance(source, Tensor | np.ndarray) and source.ndim == 6
    return is_batch or has_multiple_scenes(source, grid)


def _copy_if_array(source: object) -> object:
    if isinstance(source, Tensor):
        return source.detach().clone()
    return source.copy() if isinstance(source, np.ndarray) else source

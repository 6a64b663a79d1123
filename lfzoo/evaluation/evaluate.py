"""`evaluate`: one model's scores on a split."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from lfzoo.arguments import validate_integer
from lfzoo.core import LightFieldModel
from lfzoo.data.base import Scenes, as_scenes
from lfzoo.data.datasets import LightFieldDataset, open_dataset
from lfzoo.data.transforms import Sample
from lfzoo.errors import LFZooTypeError, LFZooValueError, format_truncated_list
from lfzoo.evaluation.class_mapping import ClassMap, Scorer
from lfzoo.evaluation.metrics import Confusion
from lfzoo.evaluation.report import open_report
from lfzoo.evaluation.selection import detect_selection_overlap
from lfzoo.evaluation.submission import open_submission
from lfzoo.io.prefetch import read_ahead
from lfzoo.io.reader import LoadedViews
from lfzoo.ops.views import Offset
from lfzoo.results.segmentation import Segmentation

type DataSource = str | Path | Dataset[Any] | Sequence[tuple[Any, Any]]

_READER_OPTIONS = ("grid", "centre", "orientation")


def open_scenes(
    source: DataSource,
    split: str,
    class_names: Sequence[str],
    disparity: str,
    options: dict[str, Any],
) -> Scenes:
    """Open and validate the scenes to score.

    Args:
        source: A directory or a dataset.
        split: The split of a directory.
        class_names: The classes of a dataset that has no `class_names`.
        disparity: `estimated`, `authors` or `truth`.
        options: `grid`, `centre` and `orientation` are removed from it and applied.
    """
    reader_options = {name: options.pop(name) for name in _READER_OPTIONS if name in options}
    specified = [name for name, value in reader_options.items() if value not in (None, "auto")]
    if isinstance(source, str | Path):
        scenes: Scenes = open_dataset(source, split, **reader_options)
    elif specified:
        raise LFZooValueError(
            f"{format_truncated_list(specified)} applies only if data is a directory; "
            "pass it to open_dataset"
        )
    else:
        scenes = as_scenes(source, class_names)
    if isinstance(scenes, LightFieldDataset):  # it validates without decoding any view
        _, pixel_counts = scenes.validate_scenes(disparity)
        if scenes.labelled and not pixel_counts.any():
            raise LFZooValueError(f"{scenes} has no labelled pixel")
    return scenes


def read_sample(
    scenes: Scenes, index: int, offsets: Sequence[Offset] | None, disparity: str
) -> Sample:
    """Read a scene, with its stored disparity if that is requested.

    Args:
        scenes: The dataset.
        index: The scene's index.
        offsets: The views to decode, or None for all.
        disparity: `estimated`, `authors` or `truth`.
    """
    stored_disparity = None if disparity == "estimated" else scenes.read_disparity(index, disparity)
    return scenes.load_sample(index, offsets, stored_disparity)


def predict_scenes(
    model: LightFieldModel,
    scenes: Scenes,
    scene_indices: Sequence[int],
    disparity: str = "estimated",
    *,
    cache: bool = False,
    **options: Any,
) -> Iterator[tuple[int, Segmentation, Tensor]]:
    """Yield each scene's index, result and ground truth, while the next scene is decoded.

    Args:
        model: It is prepared once, when the first result is requested.
        scenes: The dataset.
        scene_indices: The scenes to predict.
        disparity: `estimated`, `authors` or `truth`.
        cache: Cache estimated disparity on disk, for scenes that are scored repeatedly.
        **options: For `model.predict`.
    """
    prepared_model = model.prepared()
    protocol = options.get("protocol", "default")
    offsets = model.views_to_read(protocol, options.get("all_views", False))
    cache = cache and model.takes_disparity and len(scenes.offsets) > 1 and not scenes.transform
    futures = read_ahead(
        lambda index: read_sample(scenes, index, offsets, disparity), scene_indices
    )
    for index, future in zip(scene_indices, futures, strict=True):
        sample = future.result()
        disparity_map = sample.disparity
        if disparity_map is None and cache:
            disparity_range = options.get("disparity_range")
            disparity_map = scenes.estimate_disparity(index, model, disparity_range, protocol)
        views = LoadedViews(sample.views, scenes.offsets)
        result = prepared_model.predict(views, disparity=disparity_map, **options)
        yield index, result, sample.labels


class _ViewScorer:
    """Accumulates scores over every labelled view, and over the corners of the grid."""

    def __init__(self, centre_scorer: Scorer) -> None:
        scenes = centre_scorer.scenes
        if scenes.transform or len(scenes.load_view_labels(0)) < 2:
            raise LFZooValueError(
                f"{scenes} has labels for one view of each scene; all_views=True needs files "
                "such as 1_1_label.npy, as in UrbanLF-Syn, and no transform"
            )
        rows, columns = ({min(axis), max(axis)} for axis in zip(*scenes.offsets, strict=True))
        self._corners = {(du, dv) for du in rows for dv in columns}
        self._scorer = centre_scorer
        self._offsets: set[Offset] = set()
        arguments = scenes.class_names, centre_scorer.protocol.empty_classes_count
        self._confusion = Confusion(*arguments)
        self._corner_confusion = Confusion(*arguments)

    def add_result(self, index: int, result: Segmentation) -> None:
        assert result.view_labels is not None and result.centre is not None
        row, column = result.centre
        for (du, dv), labels in self._scorer.scenes.load_view_labels(index).items():
            predicted = self._scorer.map_labels(result.view_labels[row + du, column + dv])
            self._offsets.add((du, dv))
            self._confusion.add(predicted, labels)
            if (du, dv) in self._corners:
                self._corner_confusion.add(predicted, labels)

    def compute_scores(self) -> dict[str, Any]:
        has_corners = bool(self._offsets & self._corners)
        return {
            **self._confusion.scores(),
            "corner_miou": self._corner_confusion.scores()["miou"] if has_corners else None,
            "views": len(self._offsets),
        }


def describe_model(model: LightFieldModel) -> str:
    """Return a display name.

    Args:
        model: A model that was passed as an object.
    """
    name = model.architecture or type(model).__name__
    return f"{name} (from {model.origin})" if model.origin else name


def describe_scenes(scenes: Scenes, model_scorer: Scorer) -> dict[str, Any]:
    """Return the entries of a result that state what was scored and what was excluded.

    Args:
        scenes: The dataset.
        model_scorer: Its class mapping.
    """
    root, split = None, None
    if isinstance(scenes, LightFieldDataset):
        root, split = str(scenes.root), scenes.split
    return {
        "data": root,
        "split": split,
        "scenes": len(scenes),
        "scenes_without_labels": len(scenes.unlabelled),
        "classes_left_out": model_scorer.excluded_classes,
    }


def evaluate(
    model: LightFieldModel,
    data: DataSource,
    split: str = "val",
    *,
    class_map: ClassMap | None = None,
    disparity: str = "estimated",
    report: str | Path | None = None,
    worst: int = 5,
    submission: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score a model. Its classes are matched with the data's by name.

    Args:
        model: The model, on the device to run on.
        data: A directory, as for `open_dataset`, or any dataset of `(lf, labels)`. If a dataset
            has no `class_names`, its labels index the model's classes.
        split: The split of a directory.
        class_map: Renames classes of the model or the data, so that several merge:
            `{"rider": "person"}`. `"*"` stands for the model's remaining classes, and None
            excludes a class.
        disparity: `estimated`, or the stored maps: `authors` or `truth`.
        report: An output directory for each scene's error map, a ranking of the scenes, the worst
            scenes' results and a confusion plot.
        worst: How many scenes count as the worst.
        submission: A zip file for UrbanLF's benchmark, the only output of an unlabelled split.
        overwrite: Also replace files that lfzoo did not write, or that were edited.
        **options: `grid`, `centre` and `orientation` for a directory; the others for
            `model.predict`. With `all_views=True`, every labelled view is scored too.

    Returns:
        `acc`, `macc`, `miou`, `edge_miou` and each class's `iou`, in percent; `pixel_coverage`,
        the fraction of the pixels scored; and `split_selected_checkpoint`, which is None if the
        model does not record it. `docs/evaluation.md` lists all keys.
    """
    if not isinstance(model, LightFieldModel):
        raise LFZooTypeError(f"model must be a model from create_model, got {model!r:.80}")
    worst_count = validate_integer("worst", worst, 0)
    scenes = open_scenes(data, split, model.class_names, disparity, options)
    if not scenes.labelled and (report or not submission):
        raise LFZooValueError(f"{scenes} has no labels to score; pass submission and no report")
    scorer = Scorer(model, scenes, class_map, options.get("protocol", "default"))
    view_scorer = _ViewScorer(scorer) if options.get("all_views") else None
    scores = {"model": describe_model(model), **describe_scenes(scenes, scorer)}

    with ExitStack() as stack:
        if report:
            report_writer = stack.enter_context(open_report(report, scorer, worst_count, overwrite))
        if submission:
            submit_scene = stack.enter_context(
                open_submission(submission, scenes, scorer, model.num_classes, overwrite)
            )
        results = predict_scenes(model, scorer.scenes, range(len(scenes)), disparity, **options)
        for index, result, labels in tqdm(results, desc="evaluating", total=len(scenes)):
            scene_miou = scorer.add_result(result, labels) if scenes.labelled else None
            if view_scorer:
                view_scorer.add_result(index, result)
            if report:
                report_writer.add_scene(scenes.get_scene_name(index), result, labels, scene_miou)
            if submission:
                submit_scene(scenes.get_scene_name(index), result.labels)

        if scenes.labelled:
            scores |= scorer.compute_scores()
            scores["split_selected_checkpoint"] = detect_selection_overlap([model], scenes)[0]
        if view_scorer:
            scores["all_views"] = view_scorer.compute_scores()
        if report:
            scores["worst"] = report_writer.write_summary()
        if submission:
            scores["submission"] = str(Path(submission).expanduser())
    return scores

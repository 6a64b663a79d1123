"""`lfzoo evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from lfzoo.cli import common
from lfzoo.errors import LFZooFileExistsError, LFZooValueError

Split = Annotated[str, typer.Option(help="train, val or test.")]
ClassMappings = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="OLD=NEW",
        help="Score a class as another: rider=person. '*=NEW' is for the model's remaining "
        "classes, and 'OLD=' excludes a class. May be repeated.",
    ),
]


_SELECTION_NOTES = {
    True: "These scenes selected the checkpoint, so the scores are optimistic",
    False: "These scenes did not select the checkpoint",
    None: "The model has no record of which scenes selected its checkpoint",
}


def parse_class_map(class_mappings: list[str] | None) -> dict[str, str | None]:
    """Parse the values of `--map`.

    Args:
        class_mappings: Strings of the form `OLD=NEW` or `OLD=`.
    """
    class_map: dict[str, str | None] = {}
    for mapping in class_mappings or []:
        old_name, separator, new_name = map(str.strip, mapping.partition("="))
        if not (old_name and separator) or old_name in class_map:
            raise LFZooValueError(f"--map must be OLD=NEW, once for each OLD, got {mapping!r}")
        class_map[old_name] = new_name or None
    return class_map


def _format_scores(scores: dict[str, Any]) -> list[str]:
    lines = ["{model} on the {split} split of {data}, {scenes} scenes".format(**scores)]
    if count := scores["scenes_without_labels"]:
        lines.append(f"Scenes excluded for lack of labels: {count}")
    if names := scores["classes_left_out"]:
        lines.append(f"Classes that are not scored: {', '.join(names)}")
    if "miou" not in scores:
        return lines
    lines.append(f"The scores cover {100 * scores['pixel_coverage']:.3g}% of the pixels")
    lines.append(_SELECTION_NOTES[scores["split_selected_checkpoint"]])

    rows = [(key, scores[key]) for key in ("acc", "macc", "miou", "edge_miou")]
    rows += [(f"  {name}", iou) for name, iou in scores["iou"].items()]
    if view_scores := scores.get("all_views"):
        rows.append((f"miou of {view_scores['views']} views", view_scores["miou"]))
        rows.append(("miou of the corners", view_scores["corner_miou"]))
    rows += [(f"worst scene {name}", miou) for name, miou in scores.get("worst", {}).items()]
    width = max(20, *(len(name) for name, _ in rows))
    for name, value in rows:
        text = "-" if value is None else f"{value:.2f}"
        lines.append(f"{name:{width}} {text:>6}")
    return lines


def evaluate(
    data: common.Data,
    model_names: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            help="A name from `lfzoo list`, a model or run directory, or hf-hub:OWNER/REPO.",
            show_default=common.DEFAULT_MODEL,
        ),
    ] = None,
    split: Split = "val",
    as_json: common.Json = False,
    checkpoint: common.Checkpoint = None,
    class_mappings: ClassMappings = None,
    multi_scale: common.MultiScale = False,
    protocol: common.Protocol = "default",
    disparity: common.Disparity = "estimated",
    disparity_range: common.DisparityRange = None,
    all_views: Annotated[
        bool, typer.Option("--all-views", help="Also score every other view that has labels.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "--report",
            help="A directory for each scene's error map, the worst scenes and a confusion plot.",
        ),
    ] = None,
    worst_count: Annotated[
        int, typer.Option("--worst", min=0, help="How many of the worst scenes --output lists.")
    ] = 5,
    submission_path: Annotated[
        Path | None,
        typer.Option("--submission", help="The benchmark's zip. Without labels: submission.zip."),
    ] = None,
    grid: common.Grid = None,
    centre: common.Centre = None,
    orientation: common.Orientation = "auto",
    precision: common.Precision = "auto",
    tile: common.Tile = None,
    stacks: common.Stacks = None,
    device: common.Device = None,
    option_assignments: common.ModelOptions = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Score a model on a split, or write the benchmark's zip for the test split."""
    name, *other_names = model_names or [common.DEFAULT_MODEL]
    if other_names:
        raise LFZooValueError(
            f"evaluate takes one --model, got {1 + len(other_names)}; for several, run "
            "lfzoo compare with the same --model and --data options, and --output DIRECTORY"
        )
    options: dict[str, Any] = {
        "class_map": parse_class_map(class_mappings),
        "disparity_range": common.parse_disparity_range(disparity_range),
    }

    from lfzoo.data import open_dataset
    from lfzoo.evaluation.evaluate import evaluate as evaluate_model

    dataset = open_dataset(
        data,
        split,
        grid=common.parse_grid(grid),
        centre=common.parse_centre(centre),
        orientation=orientation,
    )
    if not dataset.labelled and not submission_path:
        # The user did not name this file, and it may be another model's submission.
        submission_path = Path("submission.zip")
        if submission_path.exists() and not overwrite:
            raise LFZooFileExistsError(
                f"{submission_path} exists already; pass --submission FILE or --overwrite"
            )
    scores = evaluate_model(
        common.load_model(name, checkpoint, device, option_assignments),
        dataset,
        disparity=disparity,
        report=output,
        worst=worst_count,
        submission=submission_path,
        overwrite=overwrite,
        all_views=all_views,
        multi_scale=multi_scale,
        protocol=protocol,
        precision=precision,
        tile=tile,
        stacks=stacks,
        **options,
    )
    scores["model"] = f"{name} with {checkpoint}" if checkpoint else name
    lines = _format_scores(scores)
    lines += [f"Wrote {path.expanduser()}" for path in (output, submission_path) if path]
    typer.echo(json.dumps(scores, indent=2) if as_json else "\n".join(lines))

"""`lfzoo compare`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from lfzoo.cli import common
from lfzoo.cli.evaluate import ClassMappings, Split, parse_class_map


def _parse_rows(model_arguments: list[str]) -> dict[str, list[str]]:
    """Parse the values of `--model`. Only models with the same explicit NAME share a row."""
    from lfzoo.evaluation.compare import get_unique_name

    pairs: list[tuple[str, str]] = []
    for argument in model_arguments:
        # A directory's name may contain "=", as in hyperparameter sweeps.
        is_path = os.path.exists(os.path.expanduser(argument.removeprefix("local-dir:")))
        name, separator, source = argument.partition("=")
        pairs.append((name, source) if separator and not is_path else ("", argument))
    explicit_names = {name for name, _ in pairs}
    rows: dict[str, list[str]] = {}
    for name, source in pairs:
        row_name = name or get_unique_name(source, explicit_names | rows.keys())
        rows.setdefault(row_name, []).append(source)
    return rows


def compare(
    model_arguments: Annotated[
        list[str],
        typer.Option(
            "--model",
            metavar="[NAME=]MODEL",
            help="A model's name or directory; repeat it for each. Models with the same NAME, "
            "or the runs in a directory of `train --seeds`, are averaged as seeds.",
        ),
    ],
    data: common.Data,
    output: Annotated[Path, typer.Option(help="A directory for the tables and the figure.")],
    split: Split = "val",
    as_json: common.Json = False,
    class_mappings: ClassMappings = None,
    centre_alone: Annotated[
        bool, typer.Option(help="Also score light-field models on the centre view only.")
    ] = True,
    figure_scene_count: Annotated[
        int, typer.Option("--pictures", min=0, help="How many scenes the figure shows; 0 omits it.")
    ] = 4,
    multi_scale: common.MultiScale = False,
    protocol: common.Protocol = "default",
    disparity: common.Disparity = "estimated",
    disparity_range: common.DisparityRange = None,
    grid: common.Grid = None,
    centre: common.Centre = None,
    orientation: common.Orientation = "auto",
    precision: common.Precision = "auto",
    tile: common.Tile = None,
    device: common.Device = None,
    option_assignments: common.ModelOptions = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Score several models on one split, and write tables and a figure for a paper."""
    from lfzoo.evaluation.compare import compare as compare_models
    from lfzoo.evaluation.tables import format_markdown

    comparison = compare_models(
        _parse_rows(model_arguments),
        data,
        output,
        split,
        class_map=parse_class_map(class_mappings),
        centre_alone=centre_alone,
        pictures=figure_scene_count,
        disparity=disparity,
        device=device,
        model_options=common.parse_model_options(option_assignments),
        overwrite=overwrite,
        multi_scale=multi_scale,
        protocol=protocol,
        disparity_range=common.parse_disparity_range(disparity_range),
        grid=common.parse_grid(grid),
        centre=common.parse_centre(centre),
        orientation=orientation,
        precision=precision,
        tile=tile,
    )
    if as_json:
        typer.echo(json.dumps(comparison, indent=2))
    else:
        typer.echo(f"{format_markdown(comparison)}\nWrote {output.expanduser()}")

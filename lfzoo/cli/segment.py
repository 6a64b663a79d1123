"""`lfzoo segment`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from lfzoo.cli import common
from lfzoo.errors import LFZooError
from lfzoo.io.files import check_exists

_RANKED_SCENE_COUNT = 10


def segment(
    paths: Annotated[list[Path], typer.Argument(help="Light fields, or directories of them.")],
    model: common.Model = common.DEFAULT_MODEL,
    output: Annotated[Path, typer.Option(help="Results go to OUTPUT/<scene>/.")] = Path("out"),
    checkpoint: common.Checkpoint = None,
    model_options: common.ModelOptions = None,
    grid: common.Grid = None,
    centre: common.Centre = None,
    orientation: common.Orientation = "auto",
    disparity_range: common.DisparityRange = None,
    all_views: Annotated[
        bool, typer.Option("--all-views", help="Label every view, in view_labels/.")
    ] = False,
    confidence: Annotated[
        bool, typer.Option("--confidence", help="Add confidence.png and confidence.npy.")
    ] = False,
    disparity_values: Annotated[
        bool, typer.Option("--disparity-values", help="Add disparity.npy, in pixels per view step.")
    ] = False,
    point_cloud: Annotated[
        bool, typer.Option("--point-cloud", help="Add points.ply, coloured and labelled.")
    ] = False,
    animation: Annotated[
        bool, typer.Option("--animation", help="Add sweep.gif, which moves through the views.")
    ] = False,
    legend: Annotated[bool, typer.Option(help="Add a legend to the overlay.")] = True,
    multi_scale: common.MultiScale = False,
    protocol: common.Protocol = "default",
    precision: common.Precision = "auto",
    tile: common.Tile = None,
    stacks: common.Stacks = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Write labels, an overlay and a disparity image for each light field."""
    paths = [Path(os.path.expanduser(path)) for path in paths]
    if not any(map(os.path.exists, paths)):
        check_exists(paths[0])
    grid_shape = common.parse_grid(grid)
    centre_index = common.parse_centre(centre)
    disparity_limits = common.parse_disparity_range(disparity_range)

    from tqdm.auto import tqdm
    from tqdm.contrib.logging import logging_redirect_tqdm

    from lfzoo.io.discovery import find_scenes, get_result_directory
    from lfzoo.io.prefetch import select_worker_count, write_behind
    from lfzoo.results.result_files import check_result_directory
    from lfzoo.results.segmentation import Segmentation

    scenes = find_scenes(paths, grid_shape)
    directories: dict[str, Path] = {}
    errors: dict[str, LFZooError] = {}
    uncertainties: dict[str, float] = {}
    for name, path in scenes.items():
        try:
            directory = get_result_directory(output, name, path)
            check_result_directory(directory, overwrite)
            directories[name] = directory
        except LFZooError as error:
            errors[name] = error

    def write_result(name: str, result: Segmentation) -> None:
        try:
            directory = result.save(
                directories[name],
                legend=legend,
                confidence=confidence,
                disparity_values=disparity_values,
                point_cloud=point_cloud,
                view_labels=all_views,
                animation=animation,
                overwrite=overwrite,
            )
        except LFZooError as error:
            errors[name] = error
            return
        uncertainties[name] = result.uncertainty
        bar.write(f"{directory}: {result}, uncertainty {uncertainties[name]:.3f}")

    network = common.load_model(model, checkpoint, device, model_options).prepared()
    results = network.predict(
        [scenes[name] for name in directories],
        stream=True,
        return_exceptions=True,
        progress=lambda fraction: bar.update(fraction * 0.999),  # rounding must not pass the total
        # These outputs need a disparity, which even a single-view model has if it labels all views.
        all_views=all_views or animation or point_cloud or disparity_values,
        grid=grid_shape,
        centre=centre_index,
        orientation=orientation,
        disparity_range=disparity_limits,
        multi_scale=multi_scale,
        protocol=protocol,
        precision=precision,
        tile=tile,
        stacks=stacks,
    )
    bar_format = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with (
        tqdm(total=len(directories), bar_format=bar_format) as bar,
        logging_redirect_tqdm(),
        write_behind(write_result, select_worker_count(network.device.type)) as submit_write,
    ):
        for name, result in zip(directories, results, strict=True):
            if isinstance(result, LFZooError):
                errors[name] = result
            else:
                submit_write(name, result)
        bar.n = bar.total
    _print_uncertainty_ranking(uncertainties)
    if errors:
        raise LFZooError(_format_errors(scenes, errors))


def _print_uncertainty_ranking(scene_uncertainties: dict[str, float]) -> None:
    if len(scene_uncertainties) > 1:
        ranking = sorted(scene_uncertainties.items(), key=lambda item: (-item[1], item[0]))
        typer.echo("Scenes by uncertainty (1 - mean confidence); label the first ones next:")
        for name, uncertainty in ranking[:_RANKED_SCENE_COUNT]:
            typer.echo(f"  {uncertainty:.3f}  {name}")


def _format_errors(scenes: dict[str, Path], scene_errors: dict[str, LFZooError]) -> str:
    lines = [f"{len(scene_errors)} of {len(scenes)} scenes failed:"] if len(scenes) > 1 else []
    for name, path in scenes.items():
        if name in scene_errors:
            message = str(scene_errors[name])
            lines.append(message if str(path) in message else f"{path}: {message}")
    return "\n  ".join(lines)

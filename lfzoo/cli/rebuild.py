import json
from pathlib import Path
from typing import Annotated

import typer

from lfzoo.cli.common import Overwrite, parse_size
from lfzoo.errors import LFZooValueError


def rebuild_weights(
    model: Annotated[str, typer.Argument(help="A .street2 tag, its architecture, or disparity.")],
    work_directory: Annotated[
        Path, typer.Option("--work", help="For caches and the result; all tags can share it.")
    ],
    photo_directory: Annotated[
        Path | None,
        typer.Option("--photos", help="Labelled photos with train.txt and test.txt, for a tag."),
    ] = None,
    scale: Annotated[
        float, typer.Option(min=0.0001, help="Multiplies the number of scenes and steps.")
    ] = 1.0,
    overwrite: Overwrite = False,
) -> None:
    """Train the weights that the wheel ships. For a tag, print its scores."""
    if model == "disparity":
        from lfzoo.core.precision import select_device
        from lfzoo.rebuild.disparity.recipe import rebuild_disparity_weights

        path = rebuild_disparity_weights(
            work_directory, scale, select_device(), overwrite=overwrite
        )
        typer.echo(f"The weights are in {path}")
        return
    if photo_directory is None:
        raise LFZooValueError(f"rebuilding {model} needs --photos")
    from lfzoo.rebuild.recipe import rebuild_tag

    report = rebuild_tag(model, photo_directory, work_directory, scale, overwrite=overwrite)
    typer.echo(json.dumps(report, indent=2))


def render_streets(
    output: Annotated[Path, typer.Option(help="The dataset's directory. A stopped run resumes.")],
    split: Annotated[
        str, typer.Option(help="train, val, or test, which has its own 3D models.")
    ] = "train",
    street_count: Annotated[int, typer.Option("--count", min=1, help="How many streets.")] = 12,
    first_seed: Annotated[int, typer.Option("--first", min=0, help="The first street's seed.")] = 0,
    size: Annotated[
        str, typer.Option(metavar="WIDTHxHEIGHT", help="The size of a view in pixels.")
    ] = "640x480",
    photo_directory: Annotated[
        Path | None,
        typer.Option(
            "--photos", help="Labelled photos for textures. By default all are procedural."
        ),
    ] = None,
    degrade: Annotated[
        bool,
        typer.Option("--degrade", help="Add a random camera's blur, vignetting, noise and JPEG."),
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Render simulated 3D streets in UrbanLF-Syn's layout, with labels for every view."""
    from lfzoo.rebuild.photos import list_training_photos
    from lfzoo.rebuild.sampling import PhotoSampler
    from lfzoo.synthetic.raytraced.dataset_writer import write_streets

    view_size = parse_size(size, "--size")
    texture_source = None
    if photo_directory is not None:
        texture_source = PhotoSampler.from_photos(list_training_photos(photo_directory))
    seeds = range(first_seed, first_seed + street_count)
    directories = write_streets(
        output, split, seeds, view_size, texture_source, degrade=degrade, overwrite=overwrite
    )
    typer.echo(f"Streets are in {directories[0].parent}")

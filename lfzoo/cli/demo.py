"""`lfzoo demo`."""

from pathlib import Path
from typing import Annotated

import typer

from lfzoo.cli import common


def demo(
    output: Annotated[Path, typer.Option(help="Results go to OUTPUT/demo/.")] = Path("out"),
    model: common.Model = common.DEFAULT_MODEL,
    model_options: common.ModelOptions = None,
    device: common.Device = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Render a simulated street light field, and segment it."""
    from lfzoo.data import render_street
    from lfzoo.results.result_files import check_result_directory

    check_result_directory(output / "demo", overwrite)
    typer.echo(f"Loading {model}", err=True)
    network = common.load_model(model, None, device, model_options)
    typer.echo("Rendering and segmenting a simulated street of 9x9 views", err=True)
    result = network.predict(render_street().lf)
    directory = result.save(output / "demo", overwrite=overwrite)
    typer.echo(f"{result}\nSee {directory / 'overlay.png'}")

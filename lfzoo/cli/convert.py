"""`lfzoo convert`."""

from pathlib import Path
from typing import Annotated

import typer

from lfzoo.cli.common import Overwrite


def convert_checkpoint(
    file: Annotated[Path, typer.Argument(help="A checkpoint as its authors published it.")],
    tag: Annotated[
        str | None, typer.Option(help="Such as urbanlf_syn. Required if several tags match.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Store a downloaded checkpoint in the cache, where pretrained=True finds it."""
    from lfzoo import factory

    resolved_tag, cache_path = factory.convert_checkpoint(file, tag, overwrite=overwrite)
    typer.echo(f"Wrote {cache_path}")
    typer.echo(f'Load it with create_model("{resolved_tag.name}", pretrained=True)')

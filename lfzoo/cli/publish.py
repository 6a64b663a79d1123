"""`lfzoo publish`."""

from typing import Annotated

import typer

from lfzoo.cli.common import Overwrite
from lfzoo.errors import LFZooValueError


def publish_tags(
    owner: Annotated[str, typer.Option(help="The Hub user or organisation.")],
    pattern: Annotated[str, typer.Argument(help="A wildcard pattern for the tags.")] = "*",
    include_authors: Annotated[
        bool,
        typer.Option(
            "--include-authors", help="Also other people's weights. Check their terms first."
        ),
    ] = False,
    private: Annotated[
        bool, typer.Option("--private", help="Upload only to private repositories.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Upload each tag to OWNER/<tag> on the Hub, and print the revisions to pin."""
    from lfzoo.factory import create_model, list_pretrained
    from lfzoo.weights import LocalFile
    from lfzoo.weights.cards import create_model_card
    from lfzoo.weights.serialisation import upload_model
    from lfzoo.weights.tags import TAGS

    names = [
        name
        for name in list_pretrained(pattern)
        if include_authors or isinstance(TAGS[name].source, LocalFile)
    ]
    if not names:
        raise LFZooValueError(
            f"no local tag matches {pattern!r}; the authors' tags need --include-authors"
        )
    typer.echo("# Add these lines to HUB_COPIES in lfzoo/weights/tags.py:")
    for name in names:
        model = create_model(name, pretrained=True)
        config = model.get_config()
        model_card = create_model_card(config, is_published_tag=True)
        repo_id = f"{owner}/{name}"
        revision = upload_model(
            config, model.state_dict(), model_card, repo_id, private=private, overwrite=overwrite
        )
        typer.echo(f'"{name}": ("{repo_id}", "{revision}"),')

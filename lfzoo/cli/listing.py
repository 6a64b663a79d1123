"""`lfzoo list`."""

from typing import Annotated

import typer

from lfzoo.errors import LFZooValueError


def list_models(
    pattern: Annotated[str, typer.Argument(help="A wildcard pattern, such as '*_vits'.")] = "*",
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Only models that have weights.")
    ] = False,
) -> None:
    """List the models, and their weights with scores, terms and sources."""
    from lfzoo import factory
    from lfzoo.weights.cards import group_by_provenance
    from lfzoo.weights.pretrained import is_cached
    from lfzoo.weights.tags import TAGS, list_tags

    tag_names = factory.list_pretrained(pattern)
    tags = [tag for tag in TAGS.values() if tag.name in tag_names]
    tags.sort(key=lambda tag: tag.architecture)  # stable, so the default tag stays first

    sections = []
    for heading, members in group_by_provenance(tags).items():
        lines = [f"{heading}:"]
        for tag in members:
            status = "cached" if is_cached(tag) else "to download"
            if tag.source.omits_pretrained_parts:
                status = "shipped"
            miou = tag.scores.get("miou")
            score = "no score given" if miou is None else f"{miou:.1f} mIoU {tag.scores_are}"
            lines.append(f"{tag.name:37} {status:13}{score}")
            lines.append(f"    licence: {tag.licence}; from {tag.source}")
        sections.append("\n".join(lines))
    untrained_names = [name for name in factory.list_models(pattern) if not list_tags(name)]
    if untrained_names and not pretrained:
        lines = [f"{name:37} no weights" for name in untrained_names]
        sections.append("\n".join(["To train:", *lines]))
    if not sections:
        raise LFZooValueError(f"no model matches {pattern!r}; try a wildcard, such as '*_vits'")
    typer.echo("\n\n".join(sections))

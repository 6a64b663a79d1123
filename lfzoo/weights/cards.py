"""Model cards and Markdown tables of tags."""

import re
from collections.abc import Iterable, Sequence

from lfzoo.weights.config import ModelConfig
from lfzoo.weights.tags import TAGS, Tag

_INTRODUCTION = """A light-field semantic segmentation model for lfzoo.

```python
import lfzoo

model = lfzoo.create_model("hf-hub:OWNER/REPO")  # or "local-dir:DIRECTORY"
model.predict("path/to/light_field").save("out")
```"""


def format_table(column_names: Sequence[str], table_rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table. The cells are not escaped."""
    lines = [column_names, ["---"] * len(column_names), *table_rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _escape_text(text: str) -> str:
    """Escape all punctuation, so that Markdown and HTML show `text` literally."""
    return re.sub(r"[^\w ]|_", lambda match: f"&#{ord(match[0])};", text)


def _escape_cell(text: str) -> str:
    """Escape only the characters that can start a link, a tag, code or another cell."""
    return re.sub(r"[][<>|`*&\\\r\n]", lambda match: f"&#{ord(match[0])};", text)


def _format_scores(tag: Tag, suffix: str = "") -> str:
    scores = [tag.scores.get(name + suffix) for name in ("acc", "macc", "miou")]
    if all(score is None for score in scores):
        return "not given"
    digit_count = 1 if tag.measured else 2
    return " / ".join("-" if score is None else f"{score:.{digit_count}f}" for score in scores)


def group_by_provenance(tag_list: Iterable[Tag]) -> dict[str, list[Tag]]:
    """Group tags by who scored them on which split. Groups are not comparable with each other."""
    groups: dict[str, list[Tag]] = {
        "Measured by lfzoo": [],
        "Reported by their authors on a test split": [],
        "Reported by their authors on a validation split": [],
        "Others": [],
    }
    for tag in tag_list:
        heading = "Others"
        if tag.measured:
            heading = "Measured by lfzoo"
        elif tag.split:
            heading = f"Reported by their authors on a {tag.split} split"
        groups.setdefault(heading, []).append(tag)
    return {heading: members for heading, members in groups.items() if members}


def format_score_table(tag_list: Sequence[Tag]) -> str:
    """Return a table of each tag's scores and their provenance."""
    rows = (
        [
            f"`{tag.name}`",
            _format_scores(tag),
            _format_scores(tag, "_multiscale"),
            _escape_cell(tag.scores_are),
        ]
        for tag in tag_list
    )
    return format_table(["Tag", "Acc / mAcc / mIoU", "Multi-scale", "Scores are"], rows)


def format_terms_table(tag_list: Sequence[Tag]) -> str:
    """Return a table of each tag's training data, authors, licence and source."""
    rows = (
        [f"`{tag.name}`", *map(_escape_cell, (tag.data, tag.credit, tag.licence, str(tag.source)))]
        for tag in tag_list
    )
    return format_table(["Tag", "Trained on", "By", "Licence", "Source"], rows)


def format_citations(tag_list: Sequence[Tag]) -> str:
    """Return a Markdown list of the tags' distinct citations."""
    citations = dict.fromkeys(str(tag.citation) for tag in tag_list if tag.citation)
    return "\n".join(f"- {_escape_cell(citation)}" for citation in citations)


def format_class_table(tag_list: Sequence[Tag], *, use_closeups: bool = False) -> str:
    """Return a table of the IoU of each class.

    Args:
        tag_list: Tags with the same classes. Those without scores are omitted.
        use_closeups: Whether to list `closeup_iou` instead of `iou`.
    """
    columns = {f"`{tag.name}`": tag.closeup_iou if use_closeups else tag.iou for tag in tag_list}
    columns = {heading: column for heading, column in columns.items() if column}
    rows = (
        [_escape_cell(name), *(f"{column[name]:.1f}" for column in columns.values())]
        for name in next(iter(columns.values()))
    )
    return format_table(["Class", *columns], rows)


def create_model_card(config: ModelConfig, *, is_published_tag: bool = False) -> str:
    """Return the README of a saved model.

    Args:
        config: The model's config.
        is_published_tag: Whether the weights are those of `config.origin`, so its scores apply.
    """
    tag = TAGS.get(config.origin or "")
    licences = dict(config.licences)
    if config.origin:  # a config of lfzoo 0.2 has an origin but no licences
        licences.setdefault(config.origin, tag.licence if tag else Tag.licence)

    front_matter = ["---", "library_name: lfzoo", "pipeline_tag: image-segmentation"]
    if licences:
        is_unstated = set(licences.values()) == {Tag.licence}
        front_matter.append(f"license: {'unknown' if is_unstated else 'other'}")
    front_matter += ["tags:", "- light-field", "---"]
    sections = [
        "\n".join(front_matter),
        f"# {_escape_text(config.architecture)}",
        _INTRODUCTION,
        f"Classes, in order: {', '.join(map(_escape_text, config.class_names))}.",
    ]
    if tag and is_published_tag:
        sections += [format_terms_table([tag]), format_score_table([tag])]
        if tag.iou:
            sections.append(format_class_table([tag]))
    elif tag:
        sections.append(f"These weights derive from `{tag.name}`, by {_escape_cell(tag.credit)}.")
    if licences:
        rows = ([_escape_cell(name), _escape_cell(terms)] for name, terms in licences.items())
        sections.append("The terms of all these pretrained weights apply:")
        sections.append(format_table(["Weights", "Licence"], rows))
    if tag and tag.citation:
        sections += ["To cite:", format_citations([tag])]
    return "\n\n".join(sections) + "\n"

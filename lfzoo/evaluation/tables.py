"""A comparison as Markdown, CSV and LaTeX. Names are escaped, so that they remain text."""

import csv
import io
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lfzoo.errors import format_truncated_list

type Comparison = Mapping[str, Any]
type SeedScores = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class _Column:
    title: str
    get_value: Callable[[Mapping[str, Any]], float | None]
    format_spec: str = ".1f"
    is_score: bool = True

    def compute_mean_and_std(self, seed_scores: SeedScores) -> tuple[float | None, float | None]:
        values = [value for value in map(self.get_value, seed_scores) if value is not None]
        mean = statistics.fmean(values) if values else None
        std = statistics.stdev(values) if len(values) > 1 and self.is_score else None
        return mean, std


_SUMMARY_COLUMNS = (
    _Column("mIoU", lambda scores: scores["miou"]),
    _Column("Acc", lambda scores: scores["acc"]),
    _Column("mAcc", lambda scores: scores["macc"]),
    _Column("Edge mIoU", lambda scores: scores["edge_miou"]),
    _Column("Centre view mIoU", lambda scores: scores["centre_miou"]),
    _Column("Gain from views", lambda scores: scores["gain"], "+.1f"),
    _Column("Parameters (M)", lambda scores: scores["parameters"] / 1e6, is_score=False),
    _Column("GFLOPs", lambda scores: scores["flops"] / 1e9, is_score=False),
    _Column("Time (s)", lambda scores: scores["seconds"], ".3f", is_score=False),
)
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # These are special after a line break, or form ligatures.
        **{character: f"{{{character}}}" for character in "[]*`'"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def _get_class_iou(comparison_scores: Comparison) -> Mapping[str, float | None]:
    """Return the first model's IoU. All models have the same keys, and None for the same ones."""
    return next(iter(comparison_scores["rows"].values()))[0]["iou"]


def _create_class_column(name: str, prefix: str = "") -> _Column:
    return _Column(prefix + name, lambda scores: scores["iou"][name])


def _get_selection_status(seed_scores: SeedScores) -> str:
    overlaps = [scores["split_selected_checkpoint"] for scores in seed_scores]
    if any(overlaps):
        return "yes"
    return "unknown" if None in overlaps else "no"


def _to_single_line(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(printable.split())


def _format_caption(comparison_scores: Comparison) -> str:
    rows = comparison_scores["rows"]
    text = f"Scores in percent on {comparison_scores['scenes']} scenes"
    if comparison_scores["data"]:
        text += f" of the {comparison_scores['split']} split of {comparison_scores['data']}"
    coverage = min(scores["pixel_coverage"] for seeds in rows.values() for scores in seeds)
    text += f", over {100 * coverage:.3g}% of the pixels."
    if any(len(seeds) > 1 for seeds in rows.values()):
        text += " Mean and standard deviation over seeds."
    if excluded_names := comparison_scores["classes_left_out"]:
        text += f" Not scored: {format_truncated_list(excluded_names, 20)}."
    if absent_names := [
        name for name, iou in _get_class_iou(comparison_scores).items() if iou is None
    ]:
        text += f" Not in the labels or the means: {format_truncated_list(absent_names, 20)}."
    statuses = {name: _get_selection_status(seeds) for name, seeds in rows.items()}
    if names := [name for name in rows if statuses[name] == "yes"]:
        text += f" Optimistic, since these scenes selected the checkpoint: {', '.join(names)}."
    if names := [name for name in rows if statuses[name] == "unknown"]:
        text += f" No record of which scenes selected the checkpoint: {', '.join(names)}."
    return text + f" FLOPs and time are for one scene, on {comparison_scores['device']}."


def _build_tables(
    comparison_scores: Comparison, escape_text: Callable[[str], str], plus_minus: str
) -> list[tuple[str, list[list[str]]]]:
    """Return the caption and the cells of the summary table and of the class table."""

    def format_text(text: str) -> str:
        return escape_text(_to_single_line(text))

    def format_cell(column: _Column, seed_scores: SeedScores) -> str:
        mean, std = column.compute_mean_and_std(seed_scores)
        suffix = "" if std is None else f" {plus_minus} {std:.1f}"
        return "-" if mean is None else f"{mean:{column.format_spec}}{suffix}"

    def build_cells(table_columns: Sequence[_Column]) -> list[list[str]]:
        header = ["Model", *(format_text(column.title) for column in table_columns)]
        return [header] + [
            [format_text(name), *(format_cell(column, seeds) for column in table_columns)]
            for name, seeds in comparison_scores["rows"].items()
        ]

    summary = build_cells(_SUMMARY_COLUMNS)
    seed_counts = [len(seeds) for seeds in comparison_scores["rows"].values()]
    if max(seed_counts) > 1:
        for row, count in zip(summary, ["Seeds", *seed_counts], strict=True):
            row.insert(1, str(count))
    class_names = [
        name for name, iou in _get_class_iou(comparison_scores).items() if iou is not None
    ]
    return [
        (format_text(_format_caption(comparison_scores)), summary),
        ("IoU of each class, in percent.", build_cells([*map(_create_class_column, class_names)])),
    ]


def _escape_markdown(text: str) -> str:
    # An underscore inside a word is not markup.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def format_markdown(comparison_scores: Comparison) -> str:
    """Return two tables, padded so that they are also readable as text.

    Args:
        comparison_scores: The result of `compare`.
    """
    paragraphs = []
    for caption, rows in _build_tables(comparison_scores, _escape_markdown, "±"):
        name_width, *widths = (max(4, *map(len, column)) for column in zip(*rows, strict=True))
        rows.insert(1, ["-" * name_width, *("-" * (width - 1) + ":" for width in widths)])
        lines = [[name.ljust(name_width), *map(str.rjust, cells, widths)] for name, *cells in rows]
        paragraphs += [caption, "\n".join(f"| {' | '.join(line)} |" for line in lines)]
    return "\n\n".join(paragraphs) + "\n"


def format_latex(comparison_scores: Comparison) -> str:
    """Return two `table*` environments, scaled down if they are wider than the page.

    Args:
        comparison_scores: The result of `compare`.
    """
    lines = [r"% Needs \usepackage{booktabs,adjustbox}"]
    tables = _build_tables(comparison_scores, lambda text: text.translate(_LATEX_ESCAPES), r"$\pm$")
    for caption, rows in tables:
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        lines += [
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{caption}}}",
            r"\begin{adjustbox}{max width=\linewidth}",
            rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{adjustbox}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def format_csv(comparison_scores: Comparison) -> str:
    """Return one table of unrounded values, with a column for each score's standard deviation.

    Args:
        comparison_scores: The result of `compare`.
    """
    class_columns = [
        _create_class_column(name, "IoU ") for name in _get_class_iou(comparison_scores)
    ]
    columns = [*_SUMMARY_COLUMNS, *class_columns]
    score_columns = [column for column in columns if column.is_score]
    titles = [column.title for column in columns]
    titles += [f"{column.title} std" for column in score_columns]
    titles += ["Pixel coverage", "Split selected checkpoint"]
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["Model", "Seeds", *map(escape_formula, titles)])
    for name, seeds in comparison_scores["rows"].items():
        cells = [escape_formula(name), len(seeds)]
        cells += [column.compute_mean_and_std(seeds)[0] for column in columns]
        cells += [column.compute_mean_and_std(seeds)[1] for column in score_columns]
        writer.writerow([*cells, seeds[0]["pixel_coverage"], _get_selection_status(seeds)])
    return buffer.getvalue()


def escape_formula(text: str) -> str:
    """Prefix an apostrophe where a spreadsheet would start a formula, also after a semicolon.

    Args:
        text: The content of a CSV cell.
    """
    return re.sub(r"(^|;\s*)(?=[=+\-@])", r"\1'", _to_single_line(text))

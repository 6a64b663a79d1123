"""The confusion plot and the comparison figure. Both need matplotlib, from the `train` extra."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lfzoo.classes import IGNORE, Colour
from lfzoo.errors import require_extra
from lfzoo.evaluation.metrics import Confusion
from lfzoo.results.fonts import select_font
from lfzoo.results.visualisation import draw_labels

_PANEL_INCHES = 3.2
_MAX_TEXT_LENGTH = 36
_MAX_LEGEND_CLASSES = 30


def require_matplotlib() -> None:
    """Raise an error that names the extra if matplotlib is not installed."""
    with require_extra("train"):
        import matplotlib  # noqa: F401


def _get_text_options(text: str) -> dict[str, Any]:
    """Return the properties that render a user's `text` literally, in a font with its glyphs."""
    if len(text) > _MAX_TEXT_LENGTH:  # names that are paths differ at the end
        text = "…" + text[1 - _MAX_TEXT_LENGTH :]
    text, font = select_font(text, 10)
    return {"text": text, "font": Path(str(font.path)), "fontsize": 10, "parse_math": False}


def plot_confusion(confusion: Confusion, path: Path) -> None:
    """Plot the row-normalised matrix of the classes that are labelled or predicted.

    Args:
        confusion: The counts.
        path: The image file to write.
    """
    from matplotlib.figure import Figure

    counts = confusion.counts[0]
    names = [*confusion.class_names, "(not scored)"]
    rows = counts.sum(1).nonzero().flatten().tolist()
    columns = sorted({*rows, *counts.sum(0).nonzero().flatten().tolist()})
    percentages = 100 * counts[rows][:, columns] / counts[rows].sum(1, keepdim=True)

    # Fixed axes in a tight bounding box: a layout engine takes seconds for 150 classes.
    cell_inches = max(0.17, 4 / len(columns))
    figure = Figure(figsize=(cell_inches * len(columns), cell_inches * len(rows)))
    axes = figure.add_axes((0, 0, 1, 1), xlabel="predicted", ylabel="ground truth")
    image = axes.imshow(percentages.numpy(), cmap="Blues", vmin=0, vmax=100)
    colour_axes = axes.inset_axes((1.02, 0, 0.03, 1))
    figure.colorbar(image, colour_axes, label="% of the ground-truth class")
    for axis, indices in ((axes.xaxis, columns), (axes.yaxis, rows)):
        text_options = [_get_text_options(names[index]) for index in indices]
        axis.set_ticks(range(len(indices)), [options["text"] for options in text_options])
        for label, options in zip(axis.get_ticklabels(), text_options, strict=True):
            label.set(**options)
    axes.tick_params("x", labelrotation=90)
    figure.savefig(path, dpi=100, bbox_inches="tight")


def plot_comparison(
    scenes: Sequence[tuple[Tensor, Sequence[Tensor]]],
    model_names: Sequence[str],
    class_names: Sequence[str],
    colours: Sequence[Colour],
    path: Path,
) -> None:
    """Plot a row for each scene, above a legend of the largest classes.

    Args:
        scenes: Each one's centre view, uint8 `[3, H, W]`, and its labels `[H, W]`: the ground
            truth, then each model's.
        model_names: The column titles of the models.
        class_names: The classes.
        colours: One for each class.
        path: The image file to write.
    """
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    titles = ["Centre view", "Ground truth", *model_names]
    heights = [_PANEL_INCHES * view.shape[1] / view.shape[2] for view, _ in scenes]
    figure = Figure(figsize=(_PANEL_INCHES * len(titles), sum(heights)))
    layout = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0.02, "hspace": 0.02}
    grid = figure.subplots(
        len(scenes), len(titles), squeeze=False, height_ratios=heights, gridspec_kw=layout
    )
    pixel_counts = torch.zeros(256, dtype=torch.long)
    for row, (view, label_maps) in zip(grid, scenes, strict=True):
        row[0].imshow(view.permute(1, 2, 0).numpy())
        for axes, labels in zip(row[1:], label_maps, strict=True):
            image = draw_labels(labels, class_names, colours)
            axes.imshow(image.convert("RGB"), interpolation="nearest")
            pixel_counts += torch.tensor(image.histogram())
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, title in zip(grid[0], titles, strict=True):
        axes.title.set(**_get_text_options(title))

    entries = dict(enumerate(zip(class_names, colours, strict=True)))
    entries[IGNORE] = ("not scored", (255, 255, 255))
    largest = pixel_counts.topk(_MAX_LEGEND_CLASSES).indices.tolist()
    names, legend_colours = zip(
        *(entries[i] for i in sorted(largest) if pixel_counts[i]), strict=True
    )
    legend = figure.legend(
        [Patch(facecolor="#" + bytes(colour).hex(), edgecolor="grey") for colour in legend_colours],
        [""] * len(names),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=2 * len(titles),
        frameon=False,
    )
    for label, name in zip(legend.get_texts(), names, strict=True):
        label.set(**_get_text_options(name))
    figure.savefig(path, dpi=150, bbox_inches="tight")

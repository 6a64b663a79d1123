import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from lfzoo.cli import common
from lfzoo.errors import LFZooValueError

_ALIGNMENT_HINTS = {
    "aligned": "no correction is needed",
    "corrected": "corrected automatically",
    "misaligned": "correct it with lfzoo.ops.align_views",
    "needs rectification": "the views need rectification",
}


def inspect_scene(
    scene: Annotated[Path, typer.Argument(help="A directory of views, or a light-field file.")],
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help="Write a figure: views, EPIs, refocus, disparity."),
    ] = None,
    grid: common.Grid = None,
    centre: common.Centre = None,
    orientation: common.Orientation = "auto",
    device: common.Device = None,
    as_json: common.Json = False,
    overwrite: common.Overwrite = False,
) -> None:
    """Show how a capture is read, with its disparity range and misalignment."""
    if output is not None and output.suffix.lower() != ".png":
        raise LFZooValueError(f"--output must be a .png file, got {output}")

    from lfzoo.core.precision import select_device
    from lfzoo.io.atomic import write_file
    from lfzoo.results.inspection import draw_inspection, inspect_light_field

    writer = write_file(output, "inspection", overwrite=overwrite) if output else nullcontext()
    with writer as figure_path:
        inspection = inspect_light_field(
            scene,
            grid=common.parse_grid(grid),
            orientation=orientation,
            centre=common.parse_centre(centre),
            device=select_device(device),
        )
        if figure_path:
            draw_inspection(inspection).save(figure_path, compress_level=1)
    report = inspection.report
    typer.echo(json.dumps(report, indent=2) if as_json else _format_report(report))


def _format_report(report: dict[str, Any]) -> str:
    fields = {
        "Layout": report["layout"],
        "Grid": "{}x{} (rows x columns), {} views".format(*report["grid"], report["view_count"]),
        "View size": f"{report['width']}x{report['height']} (width x height)",
        "Bit depth": report["bit_depth"],
        "Order of views": report["orientation_evidence"],
    }
    if report["disparity_range"]:
        far, near = report["disparity_range"]
        hint = _ALIGNMENT_HINTS[report["alignment"]]
        fields["Disparity range"] = f"{far:.2f} to {near:.2f} pixels per view step"
        fields["Misalignment"] = f"{report['misalignment']:.2f} pixels in the worst view; {hint}"
    return "\n".join(f"{name + ':':17}{value}" for name, value in fields.items())

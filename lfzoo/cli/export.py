"""`lfzoo export`."""

from pathlib import Path
from typing import Annotated

import typer

from lfzoo.cli import common


def export(
    model: common.Model = common.DEFAULT_MODEL,
    output: Annotated[Path, typer.Option(help="The ONNX file.")] = Path("model.onnx"),
    size: Annotated[str, typer.Option(help="WIDTHxHEIGHT of a view.")] = "640x480",
    grid: Annotated[str, typer.Option(help="ROWSxCOLUMNS of views.")] = "9x9",
    views_input: Annotated[
        bool,
        typer.Option("--views-input", help="Accept only the views that the model reads."),
    ] = False,
    disparity_input: Annotated[
        bool,
        typer.Option("--disparity-input", help="Accept disparity, instead of estimating it."),
    ] = False,
    disparity_output: Annotated[
        bool, typer.Option("--disparity-output", help="Add the output disparity.")
    ] = False,
    labels_output: Annotated[
        bool, typer.Option("--labels-output", help="Add the output labels, in uint8.")
    ] = False,
    dynamic_batch: Annotated[
        bool, typer.Option("--dynamic-batch", help="Accept any batch size, not only 1.")
    ] = False,
    precision: Annotated[str, typer.Option(help="float32 or float16.")] = "float32",
    checkpoint: common.Checkpoint = None,
    model_options: common.ModelOptions = None,
    overwrite: common.Overwrite = False,
) -> None:
    """Write a model as ONNX for one input size, verified with ONNX Runtime."""
    view_size = common.parse_size(size, "--size")
    grid_shape = common.parse_integer_pair(grid, "--grid")

    from lfzoo.export.onnx_file import export_onnx, require_onnx_runtime

    require_onnx_runtime()
    max_error = export_onnx(
        common.load_model(model, checkpoint, "cpu", model_options),
        output,
        view_size,
        grid_shape,
        disparity_input=disparity_input,
        disparity_output=disparity_output,
        labels_output=labels_output,
        views_input=views_input,
        dynamic_batch=dynamic_batch,
        precision=precision,
        overwrite=overwrite,
    )
    typer.echo(
        f"Wrote {output}; ONNX Runtime's probabilities are within {max_error:.1g} of torch's"
    )

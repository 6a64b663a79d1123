"""Write a model as ONNX, and verify the file with ONNX Runtime."""

import copy
import importlib.util
import json
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from lfzoo.arguments import validate_integer
from lfzoo.core import LightFieldModel
from lfzoo.core.precision import parse_precision
from lfzoo.data import render_street
from lfzoo.errors import (
    LFZooImportError,
    LFZooRuntimeError,
    LFZooTypeError,
    LFZooValueError,
    require_extra,
)
from lfzoo.export.inference_module import InferenceModule
from lfzoo.io.atomic import write_file
from lfzoo.io.limits import check_size
from lfzoo.ops.views import Views

# On the mean, because rounding can change the selected disparity or label of a few pixels.
_MAX_MEAN_ERRORS = {"probabilities": 1e-3, "disparity": 0.05}
_FLOAT16_ERROR_FACTOR = 5
_UPGRADE_HINT = "upgrade onnxruntime and onnxscript"


def export_onnx(
    model: LightFieldModel,
    file: str | Path,
    size: tuple[int, int] = (480, 640),
    grid: tuple[int, int] = (9, 9),
    *,
    disparity_input: bool = False,
    disparity_output: bool = False,
    labels_output: bool = False,
    views_input: bool = False,
    dynamic_batch: bool = False,
    precision: str | torch.dtype = "float32",
    overwrite: bool = False,
) -> float:
    """Write a graph from `lf`, uint8 `[B, *grid, 3, *size]`, to `probabilities` `[B, C, *size]`.

    The file's metadata contains `class_names`, `class_colours` and `view_offsets`, as JSON.

    Args:
        model: On any device and in any mode. It is not modified.
        file: The output path.
        size: The height and width of a view.
        grid: The rows and columns of views.
        disparity_input: Add the input `disparity`, float32 `[B, *size]`, instead of estimating it.
        disparity_output: Add the output `disparity`.
        labels_output: Add the output `labels`, uint8 `[B, *size]`.
        views_input: Replace `lf` by `views`, uint8 `[B, N, 3, *size]`: only the views that the
            model reads, in the order of `view_offsets`.
        dynamic_batch: Accept any batch size B. By default B is 1.
        precision: `float32`, or `float16` for the network's weights and layers. The types of the
            inputs and outputs are the same.
        overwrite: Whether to replace a file that is not an earlier, unchanged export.

    Returns:
        The maximum difference between ONNX Runtime's probabilities and torch's in float32, on a
        scene that was not used for tracing.

    Raises:
        RuntimeError: If the model cannot be traced, or the results differ. Nothing is written.
    """
    require_onnx_runtime()
    size, grid = _validate_pair("size", size), _validate_pair("grid", grid)
    check_size(grid, size, "the export")
    dtype = parse_precision(precision)
    if dtype == torch.bfloat16:
        raise LFZooValueError(f"precision must be float32 or float16 for ONNX, got {precision!r}")
    if disparity_input and disparity_output:
        raise LFZooValueError("disparity_input and disparity_output exclude each other")
    if disparity_input and not (model.takes_disparity and grid != (1, 1)):
        raise LFZooValueError(f"{model.display_name} reads no disparity; omit disparity_input")

    with write_file(file, "onnx", overwrite=overwrite) as temporary_path, torch.no_grad():
        model = copy.deepcopy(model).cpu()
        model._compiled_compute = None  # the exporter does its own tracing
        outputs = {"disparity_output": disparity_output, "labels_output": labels_output}
        module = InferenceModule(model, grid, **outputs, precision=dtype)

        scene = render_street(1, size, grid)
        lf = scene.lf[None]
        inputs = {"views": Views.from_grid(lf).take(module.offsets)} if views_input else {"lf": lf}
        if disparity_input:
            inputs["disparity"] = scene.disparity[None]
        expected = InferenceModule(model, grid, **outputs, precision="float32")(*inputs.values())

        _write_graph(module, inputs, dynamic_batch, temporary_path)
        return _verify_graph(temporary_path, module, inputs, expected)


def require_onnx_runtime() -> None:
    """Raise `ImportError`, with the cause, unless the packages of the extra `export` import."""
    if sys.version_info >= (3, 15) and importlib.util.find_spec("onnxruntime") is None:
        raise LFZooImportError(
            "ONNX export verifies its file with onnxruntime, which has no build for Python "
            f"{sys.version_info[0]}.{sys.version_info[1]}; export under Python 3.14 or 3.13, or "
            "use torch.export with lfzoo.export.InferenceModule"
        )
    with require_extra("export"):
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401


def _validate_pair(name: str, values: tuple[int, int]) -> tuple[int, int]:
    if not hasattr(values, "__len__") or len(values) != 2:
        raise LFZooTypeError(f"{name} must be a pair of integers, got {name}={values!r}")
    return validate_integer(name, values[0], 1), validate_integer(name, values[1], 1)


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Hide the exporter's warnings about its own internals; the file is verified afterwards."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


@_suppress_exporter_output()
def _write_graph(
    module: InferenceModule, inputs: dict[str, Tensor], dynamic_batch: bool, path: Path
) -> None:
    from onnx_ir.passes import common
    from onnxscript import optimizer

    from lfzoo.export.op_substitutions import TRANSLATION_TABLE

    model = module.model
    batch_size = 2 if dynamic_batch else 1  # tracing would treat a size of 1 as a constant
    examples = tuple(x.new_zeros(batch_size, *x.shape[1:]) for x in inputs.values())
    batch_axis = {0: torch.export.Dim("batch", min=1)}
    try:
        program = torch.onnx.export(
            module,
            examples,
            input_names=list(inputs),
            output_names=module.output_names,
            dynamic_shapes=tuple(batch_axis for _ in inputs) if dynamic_batch else None,
            custom_translation_table=TRANSLATION_TABLE,
            optimize=False,  # its rewrite rules take minutes, and the runtime has its own
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise LFZooRuntimeError(
            f"torch {torch.__version__} cannot export {model.display_name}: {cause}; upgrade torch "
            "and onnxscript, and in a model of your own, do not branch on a tensor's values"
        ) from error
    assert program is not None
    input_shape = program.model.graph.inputs[0].shape
    if dynamic_batch and input_shape is not None and input_shape.is_static():
        raise LFZooRuntimeError(
            f"{model.display_name} fixes the batch size while it is traced; replace len(x) by "
            "x.shape[0] in its code, or omit dynamic_batch"
        )
    optimizer.inline(program.model)
    optimizer.fold_constants(program.model)  # the runtime warns of those that it cannot fold
    optimizer.remove_unused_nodes(program.model)
    common.ClearMetadataAndDocStringPass()(program.model)  # stack traces, with local paths
    program.model.metadata_props.update(
        architecture=model.architecture,
        class_names=json.dumps(model.class_names, ensure_ascii=False),
        class_colours=json.dumps(model.class_colours),
        view_offsets=json.dumps(module.offsets),
        **({"origin": model.origin} if model.origin else {}),
    )
    program.save(path, external_data=False)


def _verify_graph(
    path: Path,
    module: InferenceModule,
    inputs: dict[str, Tensor],
    expected_outputs: tuple[Tensor, ...],
) -> float:
    """Compare ONNX Runtime's outputs with torch's; return the probabilities' maximum error."""
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        arrays = session.run(module.output_names, {name: x.numpy() for name, x in inputs.items()})
    except Exception as error:  # the runtime's errors have no other common base
        raise LFZooRuntimeError(
            f"ONNX Runtime cannot run the graph ({error}), so nothing was written; {_UPGRADE_HINT}"
        ) from error
    errors = {
        name: (torch.from_numpy(array) - expected).abs()
        for name, array, expected in zip(module.output_names, arrays, expected_outputs, strict=True)
        if name in _MAX_MEAN_ERRORS
    }
    is_float16 = module.settings.dtype == torch.float16
    for name, error_map in errors.items():
        mean_error = float(error_map.mean())
        if not mean_error < _MAX_MEAN_ERRORS[name] * (_FLOAT16_ERROR_FACTOR if is_float16 else 1):
            hint = "export in float32" if is_float16 else _UPGRADE_HINT
            raise LFZooRuntimeError(
                f"ONNX Runtime's {name} and torch's differ by {mean_error:.2g} on average, "
                f"so nothing was written; {hint}"
            )
    return float(errors["probabilities"].max())

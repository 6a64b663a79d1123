"""The inference function as a module from tensors to tensors."""

import torch
from torch import Tensor, nn

from lfzoo.core import LightFieldModel
from lfzoo.core.inference import InferenceSettings, run_inference
from lfzoo.core.inference_optimisation import prepare_for_inference
from lfzoo.core.precision import parse_precision
from lfzoo.errors import LFZooValueError
from lfzoo.ops.disparity import estimate_disparity
from lfzoo.ops.image import resize
from lfzoo.ops.rigs import select_usable_offsets
from lfzoo.ops.views import CENTRE, Views, list_grid_offsets

_UNTILED = 2**30


class InferenceModule(nn.Module):
    """The default `predict` for one grid, ready for `torch.export` and `torch.compile`.

    It neither tiles large images, nor checks the order of the views, nor aligns them.

    Args:
        model: In any mode. The module runs an optimised copy, on the same device.
        grid: The rows and columns of views.
        disparity_output: Also return the disparity, as `predict` estimates it.
        labels_output: Also return the labels.
        precision: `float32`, `float16` or `bfloat16`, for the network's layers.

    Attributes:
        offsets: The `(du, dv)` of the N views that it reads.
        output_names: The names of the tensors that it returns.
    """

    def __init__(
        self,
        model: LightFieldModel,
        grid: tuple[int, int] = (9, 9),
        *,
        disparity_output: bool = False,
        labels_output: bool = False,
        precision: str | torch.dtype = "float32",
    ) -> None:
        super().__init__()
        dtype = parse_precision(precision)
        self.model = prepare_for_inference(model, None if dtype == torch.float32 else dtype)
        self.settings = InferenceSettings(tile=_UNTILED, dtype=dtype)
        self.grid = tuple(grid)
        model_offsets = list(dict.fromkeys([*model.views, CENTRE]))
        if model.protocol().reads_whole_grid:
            model_offsets = list_grid_offsets(grid)
        elif model.needs_disparity or disparity_output:
            needs_star = not model.needs_disparity
            model_offsets = list(model.views_to_read(all_views=needs_star) or ())
        self.offsets = tuple(select_usable_offsets(list_grid_offsets(grid), model_offsets))
        self.output_names = ["probabilities"]
        self.output_names += ["disparity"] if disparity_output else []
        self.output_names += ["labels"] if labels_output else []
        self.eval()

    def forward(self, lf: Tensor, disparity: Tensor | None = None) -> tuple[Tensor, ...]:
        """Segment a batch.

        Args:
            lf: uint8 `[B, U, V, 3, H, W]`, or only the views at `offsets`, `[B, N, 3, H, W]`.
            disparity: float32 `[B, H, W]`. By default estimated, if the model needs it.

        Returns:
            float32 probabilities `[B, C, H, W]`; then, if requested, the float32 disparity and
            the uint8 labels, both `[B, H, W]`.
        """
        if lf.ndim == 6 and tuple(lf.shape[1:3]) != self.grid:
            raise LFZooValueError(f"lf must have grid={self.grid}, got shape {list(lf.shape)}")
        views = Views(lf, self.offsets) if lf.ndim == 5 else Views.from_grid(lf).among(self.offsets)
        if not self.model.any_grid:
            views.require(self.model.views, self.model.display_name)
        with torch.no_grad():
            probabilities, disparity = run_inference(self.model, views, disparity, self.settings)
        outputs = {"probabilities": resize(probabilities, views.size)}
        if "disparity" in self.output_names:
            if disparity is None or not self.model.needs_disparity:
                disparity = estimate_disparity(views, align=False)
            outputs["disparity"] = disparity
        if "labels" in self.output_names:
            outputs["labels"] = outputs["probabilities"].argmax(1).byte()
        return tuple(outputs.values())

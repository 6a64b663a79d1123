"""Deploy a model without lfzoo, through ONNX or `torch.export`."""

from lfzoo.export.inference_module import InferenceModule
from lfzoo.export.onnx_file import export_onnx

__all__ = ["InferenceModule", "export_onnx"]

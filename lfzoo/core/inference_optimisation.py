"""Turn a model into a faster copy for inference."""

from itertools import pairwise
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.hrnet import HighResolutionNet
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from lfzoo.layers.blocks import can_fold_norm, fold_norm
from lfzoo.layers.vit_attention import BlockwiseAttention

# timm's modules in which `bn<N>` directly follows `conv<N>`.
_NUMBERED_PAIR_TYPES = (BasicBlock, Bottleneck, ResNet, HighResolutionNet)
# The attributes of every module: dicts of parameters, buffers, children and hooks, among others.
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class PrecastLayer(nn.Module):
    """A layer that also stores its parameters in 16 bits, so that autocast need not cast them."""

    weight: Tensor
    bias: Tensor | None
    precast_weight: Tensor
    precast_bias: Tensor | None

    def select_parameters(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the weight and the bias in the dtype in which the layer will run on `x`."""
        device_type = x.device.type
        if torch.is_autocast_enabled(device_type):
            weight = self.precast_weight
            if torch.get_autocast_dtype(device_type) == weight.dtype:
                return weight, self.precast_bias
        return self.weight, self.bias


class _PrecastLinear(nn.Linear, PrecastLayer):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, *self.select_parameters(x))


class _PrecastConv2d(nn.Conv2d, PrecastLayer):
    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, *self.select_parameters(x))


_PRECAST_TYPES: dict[type, type] = {nn.Linear: _PrecastLinear, nn.Conv2d: _PrecastConv2d}


def is_prepared(model: nn.Module) -> bool:
    """Return whether `model` came from `prepare_for_inference`, so that it cannot be saved."""
    return getattr(model, "_is_prepared", False)


def prepare_for_inference[Module: nn.Module](
    model: Module, autocast_dtype: torch.dtype | None = None
) -> Module:
    """Create a float32 copy of `model`, in eval mode, that computes the same result faster.

    A module may define `for_inference()`. It is called on that module's copy, may replace its
    attributes but not write into its tensors, and returns the module to run. Batch norms are then
    folded into the preceding convolutions. A module that contains a hook is not optimised, so
    that the hook receives the same values as in `forward`.

    Args:
        model: Any module. The copy shares the tensors that it does not change.
        autocast_dtype: If set, convolutions and linear layers also store their parameters in it.
    """
    if is_prepared(model) and not model.training:
        return model
    # Inference-mode tensors would make the copy unusable outside that mode.
    with torch.inference_mode(False), torch.no_grad():
        root = nn.ModuleList([_copy_module(model, {})])
        _apply_inference_optimisations(root, set())
        for module in root.modules():
            if isinstance(module, nn.Conv2d | nn.Linear) and not _has_hooks(module):
                _optimise_parameters(module, autocast_dtype)
    vars(root[0])["_is_prepared"] = True
    return root[0].eval()  # type: ignore[return-value]


def _copy_module(module: nn.Module, module_copies: dict[int, nn.Module]) -> nn.Module:
    """Create new modules around the same tensors and hooks, both of which `deepcopy` would copy."""
    if id(module) in module_copies:
        return module_copies[id(module)]
    copy = module_copies[id(module)] = object.__new__(type(module))
    attributes = vars(copy)
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, copy)
        elif name in _MODULE_ATTRIBUTES and isinstance(value, dict | set):
            value = value.copy()
        attributes[name] = value
    attributes.pop("_compiled_call_impl", None)  # it is bound to the original
    attributes["training"] = False
    for name, child in module._modules.items():
        if child is not None:
            copy._modules[name] = _copy_module(child, module_copies)
    for name, parameter in module._parameters.items():
        if _needs_float32_cast(parameter):
            copy._parameters[name] = nn.Parameter(parameter.float())  # type: ignore[union-attr]
    for name, buffer in module._buffers.items():
        if _needs_float32_cast(buffer):
            copy._buffers[name] = buffer.float()  # type: ignore[union-attr]
    return copy


def _needs_float32_cast(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float32


def _has_hooks(module: nn.Module) -> bool:
    return any(child._forward_hooks or child._forward_pre_hooks for child in module.modules())


def _apply_inference_optimisations(
    parent_module: nn.Module, visited_modules: set[nn.Module]
) -> None:
    for name, child in list(parent_module.named_children()):
        if child in visited_modules:
            continue
        visited_modules.add(child)
        if hasattr(child, "for_inference") and not _has_hooks(child):
            child = child.for_inference()  # type: ignore[operator]
        elif BlockwiseAttention.supports_layer(child) and not _has_hooks(child):
            child = BlockwiseAttention(child)
        parent_module._modules[name] = child
        _apply_inference_optimisations(child, visited_modules)
        _fold_batch_norms(child)


def _fold_batch_norms(module: nn.Module) -> None:
    children = module._modules
    if type(module).forward is nn.Sequential.forward:
        name_pairs = list(pairwise(children))
    elif type(module) in _NUMBERED_PAIR_TYPES:
        name_pairs = [(f"conv{index}", f"bn{index}") for index in (1, 2, 3)]
    else:
        return
    for conv_name, norm_name in name_pairs:
        conv: Any = children.get(conv_name)
        norm: Any = children.get(norm_name)
        if can_fold_norm(conv, norm) and not _has_hooks(conv) and not _has_hooks(norm):
            children[conv_name] = fold_norm(conv, norm)
            children[norm_name] = nn.Identity()


def _optimise_parameters(module: nn.Conv2d | nn.Linear, autocast_dtype: torch.dtype | None) -> None:
    if isinstance(module, nn.Conv2d) and "weight" in module._parameters:
        # Feature maps are channels-last; weights in another layout are converted on every call.
        module.weight = nn.Parameter(module.weight.contiguous(memory_format=torch.channels_last))
    if autocast_dtype is not None and type(module) in _PRECAST_TYPES:
        module.__class__ = _PRECAST_TYPES[type(module)]
        module._buffers = dict(module._buffers)  # `fold_norm` shares it with the unfolded layer
        for name, parameter in (("weight", module.weight), ("bias", module.bias)):
            precast = None if parameter is None else parameter.to(autocast_dtype)
            module.register_buffer(f"precast_{name}", precast, persistent=False)

"""The checkpoints of CMNeXt's and OAFuser's authors. No other module has their key names."""

import re
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from lfzoo.models.cmnext.mit import MixTransformer
from lfzoo.weights import CheckpointFormat, HubFile, PretrainedPart
from lfzoo.weights.state_dict import State, rename_keys

AUTHORS_REPO = "InSAI-Lab/CMNeXt"

RenameRules = Sequence[tuple[str, str]]
"""Patterns and their replacements, applied in order. `<n>` marks a 1-based stage index."""

_MIT_BLOCK_RULES: RenameRules = (
    (r"attn\.q\.", "attention.query."),
    (r"attn\.kv\.", "attention.key_value."),
    (r"attn\.sr\.", "attention.shrink.0."),
    (r"attn\.norm\.", "attention.shrink.1."),
    (r"attn\.proj\.", "attention.output."),
    (r"mlp\.fc1\.", "feed_forward.expand."),
    (r"mlp\.dwconv\.dwconv\.", "feed_forward.mix."),
    (r"mlp\.fc2\.", "feed_forward.contract."),
)


def _create_mit_rules(old_prefix: str, new_prefix: str) -> RenameRules:
    return (
        (rf"^{old_prefix}patch_embed(\d)\.proj", rf"{new_prefix}<\1>.embed.0"),
        (rf"^{old_prefix}patch_embed(\d)\.norm", rf"{new_prefix}<\1>.embed.1"),
        (rf"^{old_prefix}block(\d)", rf"{new_prefix}<\1>.blocks"),
        (rf"^{old_prefix}norm(\d)", rf"{new_prefix}<\1>.norm"),
    )


_SHARED_RULES: RenameRules = (
    *_create_mit_rules(r"backbone\.", "backbone.net."),
    *_MIT_BLOCK_RULES,
    (r"cross\.channel_proj(\d)", r"path\1.expand"),
    (r"cross\.cross_attn\.kv(\d)", r"path\1.key_value"),
    (r"cross\.end_proj(\d)", r"path\1.contract"),
    (r"cross\.norm(\d)", r"path\1.norm"),
    (r"\.path1\.", ".centre."),
    (r"\.path2\.", ".side."),
    (r"channel_emb\.residual", "shortcut"),
    (r"channel_emb\.channel_embed", "merge"),
    (r"channel_emb\.norm", "norm"),
    (r"^decode_head\.linear_c(\d)\.proj", r"decoder.projections.<\1>"),
    (r"^decode_head\.linear_fuse\.(conv|0)", "decoder.fuse"),
    (r"^decode_head\.linear_fuse\.(bn|1)", "decoder.norm"),
    (r"^decode_head\.linear_pred", "classifier"),
)

_CMNEXT_RULES: RenameRules = (
    (r"^backbone\.extra_downsample_layers\.(\d)\.proj\.module", r"hubs.\1.embed"),
    (r"^backbone\.extra_downsample_layers\.(\d)\.norm\.ln_(\d+)", r"hubs.\1.queries.\2.norm"),
    (r"^backbone\.extra_score_predictor\.(\d)\.score_nets\.(\d+)", r"hubs.\1.queries.\2.score"),
    (r"^backbone\.extra_block(\d)", r"side_stages.<\1>.mixers"),
    (r"^backbone\.extra_norm(\d)", r"side_stages.<\1>.norm"),
    (r"attn\.conv0", "pooling.local"),
    (r"attn\.conv4", "pooling.weigh"),
    (r"layer_scale_1", "pooling_scale"),
    (r"layer_scale_2", "feed_forward_scale"),
    (r"c_nets\.0", "channel_gate.conv"),
    (r"^backbone\.FRMs\.(\d)\.(\w+)\.mlp", r"side_stages.\1.rectify.\2"),
    (r"^backbone\.FFMs\.(\d)", r"side_stages.\1.fuse"),
    *_SHARED_RULES,
)

_OAFUSER_RULES: RenameRules = (
    *_create_mit_rules(r"backbone\.extra_", "side_backbone.net."),
    (r"^backbone\.AFs\.(\d)\.conv", r"rectifications.\1.local"),
    (r"^backbone\.AFs\.(\d)\.epi_trans", r"rectifications.\1.transformer"),
    (r"linear_in", "expand"),
    (r"linear_out", "contract"),
    (r"attention\.out_proj", "output"),
    (r"feed_forward\.4", "feed_forward.3"),
    (r"^backbone\.FFMs", "fusions"),
    *_SHARED_RULES,
)


def _to_conv2d_weight(tensor: Tensor) -> Tensor:
    """Reshape the weight of a linear layer or of a 3D convolution of depth 1 to four axes."""
    if tensor.ndim == 2:
        return tensor[..., None, None]
    return tensor.squeeze(2) if tensor.ndim == 5 else tensor


def _convert_state(state: State, rename_rules: RenameRules) -> State:
    zero_based_rule = (r"<(\d)>", lambda match: str(int(match[1]) - 1))
    state = rename_keys(state, (*rename_rules, zero_based_rule))
    return {key: _to_conv2d_weight(tensor) for key, tensor in state.items()}


def _convert_oafuser_state(state: State) -> State:
    used_state = {}
    for key, tensor in state.items():
        if key.endswith("attention.in_proj_weight"):
            for name, weight in zip(("query", "key", "value"), tensor.chunk(3), strict=False):
                used_state[key.replace("attention.in_proj_", f"{name}.")] = weight
        elif not key.startswith(("backbone.FRMs.", "backbone.Ang_masks.")):  # unused layers
            used_state[key] = tensor
    return _convert_state(used_state, _OAFUSER_RULES)


def _detect_cmnext(state: State) -> str | None:
    if not {"backbone.patch_embed1.proj.weight", "decode_head.linear_fuse.bn.bias"} <= set(state):
        return None
    pattern = re.compile(r"backbone\.extra_downsample_layers\.0\.norm\.ln_\d+\.weight")
    side_view_count = sum(bool(pattern.fullmatch(key)) for key in state)
    architectures = {0: "cmnext1_b4", 8: "cmnext8_b4", 32: "cmnext33_b4", 80: "cmnext80_b4"}
    return architectures.get(side_view_count)


def _detect_oafuser(state: State) -> str | None:
    weight = state.get("backbone.AFs.0.conv.0.weight")
    if weight is None:
        return None
    return "oafuser9_b0" if len(weight) == 32 else "oafuser9_b4"


CMNEXT_FORMAT = CheckpointFormat(
    "CMNeXt", partial(_convert_state, rename_rules=_CMNEXT_RULES), _detect_cmnext
)
OAFUSER_FORMAT = CheckpointFormat("OAFuser", _convert_oafuser_state, _detect_oafuser)


def create_imagenet_part(backbone: MixTransformer) -> PretrainedPart:
    """Return NVIDIA's ImageNet weights for `backbone`, from the CMNeXt authors' repository."""
    source = HubFile(AUTHORS_REPO, f"pretrained/segformers/{backbone.name}.pth")
    rename_rules = (*_create_mit_rules("", ""), *_MIT_BLOCK_RULES)
    return PretrainedPart(
        backbone.net,
        source,
        partial(_convert_state, rename_rules=rename_rules),
        name=f"NVIDIA's {backbone.name}",
        licence="non-commercial use",
    )

"""The submodules of a model that start from published weights, such as its backbone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from lfzoo.errors import WeightsError
from lfzoo.layers.backbone import Backbone
from lfzoo.weights.checkpoints import Checkpoint, CheckpointFormat
from lfzoo.weights.sources import HubFile, Source
from lfzoo.weights.state_dict import State, rename_keys, validate_state
from lfzoo.weights.tags import Tag

# The bundled layers were trained on these exact files, so their revisions are pinned.
PINNED_BACKBONES = {
    "vit_small_patch14_dinov2": (
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    ),
    "vit_base_patch14_dinov2": ("facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415"),
    "vit_large_patch14_dinov2": (
        "facebook/dinov2-large",
        "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    ),
    "resnet18.a1_in1k": ("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
    "resnet50.a1_in1k": ("timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef"),
}

_DINOV2_RENAME_RULES = (
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer\.", "blocks."),
    (r"^layernorm", "norm"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention", "attn"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
)


@dataclass(frozen=True)
class PretrainedPart:
    """A submodule, and the published weights that it starts from.

    Args:
        module: The submodule. The file must contain all of its tensors.
        source: The file. Tensors that the submodule lacks, such as a classifier's, are ignored.
        convert: Maps the file's state dict to the submodule's keys.
        name: The name of these weights in a saved model's card. By default the submodule's path.
        licence: Their terms, which a saved model and its card list.
    """

    module: nn.Module
    source: Source
    convert: Callable[[State], State] = dict
    name: str = ""
    licence: str = Tag.licence

    def published_state(self) -> State:
        """Read the published value of each of the submodule's tensors."""
        expected_state = self.module.state_dict()
        file_state = self.convert(self.source.read().state)
        state = {key: tensor for key, tensor in file_state.items() if key in expected_state}
        return validate_state(expected_state, state, self.source, type(self.module).__name__)


@dataclass(frozen=True)
class _UnpublishedSource(Source):
    """Raises only when it is read, so that a local file can replace it."""

    backbone_name: str

    def read(self, checkpoint_format: CheckpointFormat | None = None) -> Checkpoint:
        raise WeightsError(
            f"timm lists no weights on the Hub for backbone={self.backbone_name!r}; "
            "choose one from timm.list_pretrained()"
        )


def _convert_dinov2_state(state: State) -> State:
    """Convert the keys of transformers to timm's, which joins the query, key and value layers."""
    state = rename_keys(state, _DINOV2_RENAME_RULES)
    for key in [key for key in state if ".query." in key]:
        tensors = [state.pop(key.replace("query", name)) for name in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(tensors)
    return state


def _convert_timm_state(state: State) -> State:
    """A ViT's final norm is `fc_norm` with average pooling, and `norm` without pooling."""
    return rename_keys(state, [(r"^fc_norm\.", "norm.")]) | state


def create_backbone_part(backbone: Backbone) -> PretrainedPart:
    """Return the timm network of `backbone` with its weights on the Hub."""
    config = backbone.net.pretrained_cfg
    repo_id, revision = PINNED_BACKBONES.get(backbone.name, (config.get("hf_hub_id"), None))
    source = HubFile(repo_id, revision=revision) if repo_id else _UnpublishedSource(backbone.name)
    is_dinov2 = str(repo_id).startswith("facebook/dinov2")
    return PretrainedPart(
        backbone.net,
        source,
        _convert_dinov2_state if is_dinov2 else _convert_timm_state,
        name=repo_id or backbone.name,
        licence=config.get("license") or Tag.licence,
    )

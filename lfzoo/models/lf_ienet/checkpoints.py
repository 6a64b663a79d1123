"""The checkpoints of LF-IENet's and LF-IENet++'s authors. No other module has their key names."""

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from lfzoo.weights import Checkpoint, CheckpointFormat, DriveFile, Tag
from lfzoo.weights.sources import normalise_file_name
from lfzoo.weights.state_dict import State, rename_keys

_KEY_RENAMES = (
    (r"^backbone\.stem\.7", "backbone.bn1"),
    (r"^backbone\.stem", "backbone.conv1"),
    (r"^backbone", "backbone.net"),
    (r"^auxiliary_head\.(\d)\.convs\.0", r"auxiliary_head.\1.0"),
    (r"^auxiliary_head\.(\d)\.conv_seg", r"auxiliary_head.\1.1"),
    (r"^auxiliary_head\.0", "centre_head"),
    (r"^auxiliary_head\.(\d)", lambda match: f"aligned_heads.{int(match[1]) - 1}"),
    (r"^decode_head\.", ""),
    (r"^center_(encoding|query|key|value)(_conv)?", r"implicit.\1"),
    (r"^reference_(encoding|key|value)(?:_conv)?\.(\d)\.(\d)", r"implicit.reference_\1s.\3.\2"),
    (r"^bottleneck_1", "implicit.join"),
    (r"^warp_feature_conv\.(\d)\.(\d)", r"explicit.reducers.\2.\1"),
    (r"^channel_attention\.attn", "explicit.gate"),
    (r"^fuse_warp_conv", "explicit.fuse"),
    (r"^remove_noise", "refinement"),
    (r"^bottleneck_2", "join"),
    (r"^conv_seg", "classifier"),
    (r"^feature_extraction_layer", "estimator.view_features"),
    (r"view_features\.conv1", "view_features.stem"),
    (r"view_features\.layers\.(\d\.\d)\.conv1", r"view_features.stages.\1.body"),
    (r"view_features\.layers\.(\d\.\d)\.downsample", r"view_features.stages.\1.shortcut"),
    (
        r"view_features\.branchs\.(\d)\.(\d)",
        lambda match: f"view_features.contexts.{match[1]}.{int(match[2]) - 1}",
    ),
    (r"view_features\.last", "view_features.fuse"),
    (r"^channel_attention_dis", "estimator.view_weights"),
    (r"^basics\.conv1", "estimator.aggregate"),
    (r"^basics\.basics", "estimator.residuals"),
    (r"^dis_(query|key|value|encoding)(_conv)?", r"estimator.context.\1"),
    (r"^dis_cls", "estimator.score"),
)
_COST_VOLUME_KEY = "decode_head.dis_cls.0.weight"


def _unwrap_checkpoint(file_content: Any) -> Checkpoint:
    metadata = file_content.get("meta")
    if not isinstance(metadata, dict):
        metadata = {}
    names = metadata.get("CLASSES")
    return Checkpoint(
        file_content.get("state_dict", file_content),
        class_names=tuple(map(str, names)) if isinstance(names, list | tuple) else None,
        run=str(metadata.get("exp_name", "")),
    )


def _count_references(state: State) -> int:
    return sum(f"decode_head.reference_encoding.0.{i}.conv.weight" in state for i in range(4))


def _detect_architecture(state: State) -> str | None:
    reference_count = _count_references(state)
    if not reference_count:
        return None
    if "backbone.stem.0.weight" not in state:
        backbone = "hr48"
    elif "backbone.layer3.22.conv1.weight" in state:
        backbone = "res101"
    else:
        backbone = "res50"
    family = "lf_ienetpp" if _COST_VOLUME_KEY in state else "lf_ienet"
    return f"{family}{reference_count}_{backbone}"


def _convert_state(state: State) -> State:
    # LF-IENet++ stores the centre's reducer after those of the references.
    centre_rename = (rf"^explicit\.reducers\.{_count_references(state)}", "centre_reducer")
    return rename_keys(state, (*_KEY_RENAMES, centre_rename))


def _is_compatible(checkpoint: Checkpoint, tag: Tag) -> bool:
    """Return whether the cost volume's width and the run's name are consistent with `tag`."""
    weight = checkpoint.state.get(_COST_VOLUME_KEY)
    if weight is not None and (len(weight) == 100) != (tag.tag == "urbanlf_real"):
        return False
    subset = re.search("urbanlf(real|syn(small|big)?)", normalise_file_name(checkpoint.run))
    return subset is None or subset[0] == normalise_file_name(tag.tag)


AUTHORS_FORMAT = CheckpointFormat(
    "LF-IENet",
    convert=_convert_state,
    recognise=_detect_architecture,
    unwrap=_unwrap_checkpoint,
    may_be=_is_compatible,
)


@dataclass(frozen=True)
class AuthorsDriveFile(DriveFile):
    """`<run>/best_mIoU.pth` in the authors' Google Drive folder."""

    def matches_name(self, text: str) -> bool:
        # The authors renamed their runs, but changed only the prefix before the backbone's name.
        run_name = normalise_file_name(PurePath(self.path).parent.name.removesuffix("_dis"))
        prefix, settings = re.split(r"(?=hr48|r\d+d8)", run_name)
        method_pattern = r"(plus(?:refine)?(?:ref\d)?|lfienet|rangernnet)?"
        match = re.search(f"{method_pattern}{settings}(?!small|big)", normalise_file_name(text))
        if match is None:
            return False
        return not match[1] or ("plus" in match[1]) == ("plus" in prefix)

    def find_candidates(self, paths: list[str]) -> list[str]:
        matching_paths = [
            path
            for path in paths
            if self.matches_name(path)
            and re.match(r"(?!iter_|latest).*\.pth$", PurePath(path).name)
        ]
        max_rank = max(map(_rank_checkpoint, matching_paths), default=None)
        return [path for path in matching_paths if _rank_checkpoint(path) == max_rank]


def _rank_checkpoint(path: str) -> tuple[int, int]:
    """Return a sort key that is highest for the best checkpoint of a run."""
    name = PurePath(path).name.lower()
    # Training writes a new "best" file whenever the score improves.
    if match := re.search(r"best_miou_iter_(\d+)\.pth$", name):
        return 1, int(match[1])
    return (2, 0) if name.endswith("best_miou.pth") else (0, 0)

"""The published weights of LFRSNet."""

from lfzoo.core.registry import register_tag
from lfzoo.weights import Citation
from lfzoo.weights.bundled import create_bundled_tag

PAPER = Citation(
    "Da Yang, Tongyu Zhu, Shuai Wang, Sizhe Wang, Zhang Xiong",
    "LFRSNet: A robust light field semantic segmentation network combining contextual and "
    "geometric features",
    "Frontiers in Environmental Science 2022",
    "https://doi.org/10.3389/fenvs.2022.996513",
)

_SHARED_OPTIONS = {"head_width": 64, "stride": 16, "freeze_backbone": True}
# The first tag is the default.
_TAG_OPTIONS = {"street2": {"width": 16, "contextual": False}, "street": {"width": 8}}

for _tag_name, _options in _TAG_OPTIONS.items():
    register_tag(
        create_bundled_tag(
            f"lfrsnet_res50.{_tag_name}",
            options=_options | _SHARED_OPTIONS,
            fixed_options=("backbone", "stride"),
            variant=True,
            citation=PAPER,
        )
    )

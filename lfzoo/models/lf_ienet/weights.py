"""The published weights of LF-IENet and LF-IENet++."""

from lfzoo.core.registry import register_tag
from lfzoo.models.lf_ienet.checkpoints import AUTHORS_FORMAT, AuthorsDriveFile
from lfzoo.weights import Citation, Tag
from lfzoo.weights.bundled import create_bundled_tag

PAPER = Citation(
    "Ruixuan Cong, Da Yang, Rongshan Chen, Sizhe Wang, Zhenglong Cui, Hao Sheng",
    "Combining Implicit-Explicit View Correlation for Light Field Semantic Segmentation",
    "CVPR 2023",
    "https://github.com/Congrx/LF-IENet",
)
PLUS_PAPER = Citation(
    "Ruixuan Cong, Hao Sheng, Dazhi Yang, Da Yang, Rongshan Chen, Sizhe Wang, Zhenglong Cui",
    "End-to-End Semantic Segmentation Utilizing Multi-scale Baseline Light Field",
    "IEEE TCSVT 2024",
    "https://ieeexplore.ieee.org/document/10440124",
)

_SUBSET_NAMES = {"real": "Real", "syn": "Syn", "syn_small": "Syn-Small", "syn_big": "Syn-Big"}
_METRICS = ("acc", "macc", "miou", "acc_multiscale", "macc_multiscale", "miou_multiscale")
_DRIVE_FOLDER_ID = "1qne_a7nxVAMq2qGGrjeF_CM8PnFXbHI-"
_PLUS_DRIVE_FOLDER_ID = "1mM0V1EWxQAv34U0upt5HfVv3iIjP88_j"

# The components of the authors' run names.
_PLUS = "lfienetplusrefine"
_REAL = "432x432_80k_UrbanLF_Real"
_SYN = "480x480_80k_UrbanLF_Syn"
_SMALL = "480x480_80k_UrbanLF_Syn_Small_dis"
_BIG = "480x480_80k_UrbanLF_Syn_Big_dis"


def _create_tag(architecture: str, subset_name: str, run_name: str, *scores: float) -> Tag:
    """Create the tag of one of the authors' runs. `scores` are reported, in `_METRICS` order."""
    is_plus = run_name.startswith(_PLUS)
    drive_folder_id = _PLUS_DRIVE_FOLDER_ID if is_plus else _DRIVE_FOLDER_ID
    return Tag(
        f"{architecture}.urbanlf_{subset_name}",
        AuthorsDriveFile(drive_folder_id, f"{run_name}/best_mIoU.pth"),
        options={"setting": subset_name} if is_plus else {},
        fixed_options=("backbone", "setting"),
        format=AUTHORS_FORMAT,
        data=f"UrbanLF-{_SUBSET_NAMES[subset_name]}",
        credit="the authors of LF-IENet++" if is_plus else "the authors of LF-IENet",
        citation=PLUS_PAPER if is_plus else PAPER,
        scores=dict(zip(_METRICS, scores, strict=False)),
        split="test",
    )


# An architecture's first tag is its default.
# fmt: off
_TAGS = [
    create_bundled_tag("lf_ienet3_vits.street2", citation=PAPER),
    create_bundled_tag("lf_ienet3_vits.street", citation=PAPER),
    _create_tag("lf_ienet3_hr48", "real", f"LF_IENet_hr48_{_REAL}",
                92.09, 86.03, 79.19, 92.82, 86.87, 80.49),
    _create_tag("lf_ienet3_hr48", "syn", f"LF_IENet_hr48_{_SYN}",
                92.41, 88.31, 81.78, 93.26, 89.25, 83.32),
    _create_tag("lf_ienet4_res50", "real", f"LF_IENet_r50-d8_{_REAL}",
                92.01, 85.10, 78.09, 92.38, 85.52, 79.08),
    _create_tag("lf_ienet4_res50", "syn", f"LF_IENet_r50-d8_{_SYN}",
                90.42, 86.17, 78.27, 91.38, 87.66, 80.33),
    _create_tag("lf_ienetpp3_hr48", "real", f"{_PLUS}_hr48_{_REAL}"),
    _create_tag("lf_ienetpp3_hr48", "syn_small", f"{_PLUS}_hr48_{_SMALL}",
                91.36, 85.83, 79.59, 92.32, 87.25, 81.35),
    _create_tag("lf_ienetpp3_hr48", "syn_big", f"{_PLUS}_hr48_{_BIG}",
                91.47, 86.14, 79.88, 92.45, 87.60, 81.92),
    _create_tag("lf_ienetpp4_res50", "real", f"{_PLUS}_ref4_r50-d8_{_REAL}"),
    _create_tag("lf_ienetpp4_res50", "syn_small", f"{_PLUS}_ref4_r50-d8_{_SMALL}",
                89.29, 83.34, 75.31, 90.31, 84.65, 77.01),
    _create_tag("lf_ienetpp4_res50", "syn_big", f"{_PLUS}_ref4_r50-d8_{_BIG}",
                89.23, 83.33, 75.44, 90.40, 84.79, 77.34),
    _create_tag("lf_ienetpp3_res101", "syn_small", f"{_PLUS}_ref3_r101-d8_{_SMALL}",
                89.80, 84.67, 76.25, 90.83, 86.05, 78.28),
    _create_tag("lf_ienetpp3_res101", "syn_big", f"{_PLUS}_ref3_r101-d8_{_BIG}",
                89.96, 84.52, 76.56, 90.90, 85.86, 78.46),
]
# fmt: on

for _tag in _TAGS:
    register_tag(_tag)

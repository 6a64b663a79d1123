"""The published weights of CMNeXt. OAFuser has none."""

from lfzoo.core.registry import register_tag
from lfzoo.models.cmnext.checkpoints import AUTHORS_REPO, CMNEXT_FORMAT, OAFUSER_FORMAT
from lfzoo.weights import Citation, HubFile, Tag, register_checkpoint_format

PAPER = Citation(
    "Jiaming Zhang, Ruiping Liu, Hao Shi, Kailun Yang, Simon Reiß, Kunyu Peng, Haodong Fu, "
    "Kaiwei Wang, Rainer Stiefelhagen",
    "Delivering Arbitrary-Modal Semantic Segmentation",
    "CVPR 2023",
    "https://arxiv.org/abs/2303.01480",
)
_LICENCE = (
    "non-commercial use, as for NVIDIA's MiT weights from which they descend; the authors' code "
    "is under Apache-2.0, and they ask commercial users to contact them"
)
# The mIoU that the authors report on Real and on Syn. They name no split, but their program reads
# only the training and validation splits, and selects the best epoch on the latter.
_REPORTED_MIOU = {1: (82.20, 78.53), 8: (83.22, 80.74), 33: (82.62, 80.98), 80: (83.11, 81.02)}

for _view_count, _scores in _REPORTED_MIOU.items():
    for _subset, _miou in zip(("real", "syn"), _scores, strict=True):
        _dataset_name = f"UrbanLF-{_subset.title()}"
        register_tag(
            Tag(
                f"cmnext{_view_count}_b4.urbanlf_{_subset}",
                HubFile(
                    AUTHORS_REPO, f"UrbanLF/cmnext_b4_urbanlf_{_subset}_rgblf{_view_count}.pth"
                ),
                options={"backbone": "mit_b4", "scramble": True},
                fixed_options=("backbone", "scramble"),
                format=CMNEXT_FORMAT,
                data=_dataset_name,
                credit="the authors of CMNeXt",
                citation=PAPER,
                licence=_LICENCE,
                scores={"miou": _miou},
                split="validation",
                scored_on=f"most likely the validation split of {_dataset_name}",
            )
        )

register_checkpoint_format(OAFUSER_FORMAT)

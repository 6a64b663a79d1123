"""UrbanLF's label convention, and how a copy of it without a class list is recognised."""

import re
from collections.abc import Iterable, Sequence

from lfzoo.classes import URBANLF_COLOURS
from lfzoo.data.class_lists import IGNORE_NAME, ClassEntry, ClassList
from lfzoo.data.label_maps import LabelMap
from lfzoo.data.layout import SceneFiles

URBANLF_CLASS_LIST = ClassList(
    (
        ClassEntry(IGNORE_NAME, 0),
        *(ClassEntry(name, i, rgb) for i, (name, rgb) in enumerate(URBANLF_COLOURS.items(), 1)),
    )
)
_SKY_ID = 14


def has_urbanlf_filenames(scenes: Sequence[SceneFiles]) -> bool:
    """Return whether all labelled `scenes` are named as in UrbanLF-Real or UrbanLF-Syn."""
    for scene in [scene for scene in scenes if scene.label_files] or scenes:
        filenames = {label_file.file.name for label_file in scene.label_files}
        is_real = re.fullmatch(r"Image\d+", scene.path.stem) and (
            "label.npy" in filenames or not filenames
        )
        if not is_real and "5_5_label.npy" not in filenames:
            return False
    return True


def has_urbanlf_ids(label_maps: Iterable[LabelMap], grid: tuple[int, int]) -> bool:
    """Return whether `label_maps` count from 1: they reach 14, or lack 0 on UrbanLF's `grid`."""
    ids = {value for label_map in label_maps for value in label_map.ids or ()}
    return _SKY_ID in ids or (grid == (9, 9) and 0 not in ids)

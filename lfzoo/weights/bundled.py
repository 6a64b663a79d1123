"""Tags of the weights that `lfzoo rebuild` trains and the wheel bundles."""

import json
from typing import Any

from lfzoo.weights.sources import BundledFile
from lfzoo.weights.tags import BUNDLED_DIRECTORY, Tag

_TRAINING_DATA = {
    "street": "street photos lifted to simulated light fields, and rendered scenes",
    "street2": "street photos, and light fields of rendered 3D streets",
}


def create_bundled_tag(name: str, **tag_fields: Any) -> Tag:
    """Return a tag with the checksum and scores of the bundled report `<name>.json`.

    Args:
        name: `architecture.tag`, the stem of the report and of the safetensors file.
        **tag_fields: Fields of `Tag`, which take precedence.
    """
    report = json.loads((BUNDLED_DIRECTORY / f"{name}.json").read_bytes())
    default_fields: dict[str, Any] = {
        "data": _TRAINING_DATA.get(name.partition(".")[2], Tag.data),
        "credit": "lfzoo",
        "licence": "non-commercial research use",
        "scores": {score: report[score] for score in ("acc", "macc", "miou")},
        "scored_on": "199 held-out street photos, without parallax",
        "measured": True,
        "iou": report["iou"],
        "closeup_iou": report.get("closeups", {}),
    }
    source = BundledFile(BUNDLED_DIRECTORY / f"{name}.safetensors", report["sha256"])
    return Tag(name, source, **default_fields | tag_fields)

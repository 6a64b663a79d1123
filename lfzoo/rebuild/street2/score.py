"""What the other views add, on rendered streets."""

from tqdm.auto import tqdm

from lfzoo.core import LightFieldModel
from lfzoo.evaluation.metrics import Confusion
from lfzoo.ops.views import CENTRE, list_star_offsets
from lfzoo.rebuild.sampling import PhotoSampler
from lfzoo.rebuild.scoring import predict_photo
from lfzoo.synthetic.raytraced.street import Street

_STREETS, _SIZE = 12, (480, 640)
_CORNERS = [(-4, -4), (-4, 4), (4, -4), (4, 4)]


def score_streets(
    model: LightFieldModel, texture_source: PhotoSampler, split: str, scale: float = 1.0
) -> dict[str, dict[str, float]]:
    """The same rendered streets with all their views, with none, and if it may, with corners."""
    rigs = {
        "9x9": list_star_offsets([1, 2, 3, 4]),
        "corners": [CENTRE, *_CORNERS],
        "centre": [CENTRE],
    }
    if not model.any_grid:
        del rigs["corners"]
    confusions = {name: Confusion(model.class_names) for name in rigs}
    model = model.prepared()
    for seed in tqdm(range(max(1, round(_STREETS * min(1, scale)))), desc="scoring streets"):
        street = Street(split, seed, texture_source).render(rigs["9x9"], _SIZE)
        for name, offsets in rigs.items():
            views = street.views.among(offsets)
            alone = name == "centre" and not model.any_grid
            result = predict_photo(model, views.centre[0]) if alone else model.predict(views)
            confusions[name].add(result.labels, street.labels[0])
    scores = {name: confusion.scores() for name, confusion in confusions.items()}
    return {name: {key: s[key] for key in ("miou", "edge_miou")} for name, s in scores.items()}

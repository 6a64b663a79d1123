"""Tags: the source, licence and scores of published weights."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal

from lfzoo.weights.checkpoints import CheckpointFormat
from lfzoo.weights.sources import Source

BUNDLED_DIRECTORY = Path(__file__).parent / "shipped"

HUB_COPIES: dict[str, tuple[str, str]] = {}
"""Tag name to (repository, revision), as `lfzoo publish` prints them."""


@dataclass(frozen=True)
class Citation:
    """A publication to cite.

    Args:
        authors: Their names, separated by commas.
        title: The publication's title.
        venue: The conference or journal, with the year.
        url: A link to it.
    """

    authors: str
    title: str
    venue: str
    url: str = ""

    def __str__(self) -> str:
        return f"{self.authors.rstrip('.')}. {self.title}. {self.venue}. {self.url}".rstrip()


@dataclass(frozen=True)
class Tag:
    """Weights for a registered model: their source, licence and scores.

    Args:
        name: `architecture.tag`.
        source: Where the file is: a `LocalFile`, `HubFile` or `DriveFile`.
        classes: The class names, in the classifier's order. By default those that the file
            stores; otherwise UrbanLF's for 14 classes, and numbers for any other count.
        options: The model's options, with which the weights were trained.
        fixed_options: Options that a caller cannot change with `pretrained=True`, because the
            weights would load but compute something else.
        variant: Whether `options` build a variant of the architecture. Without weights, the bare
            architecture name uses the options of its first tag that is not a variant.
        format: The layout of the file, if that is not the model's own state dict.
        data: What the weights were trained on.
        credit: Who trained them.
        citation: The paper that describes the model.
        licence: The terms of the weights.
        scores: `acc`, `macc` and `miou` in percent; with `_multiscale`, over several scales.
        split: The split of `data` that the scores are from.
        scored_on: What was scored, if it is not that split.
        measured: Whether lfzoo measured the scores; otherwise their authors report them.
        iou: The IoU of each class.
        closeup_iou: The IoU of each class on close-up photos.
    """

    name: str
    source: Source
    _: KW_ONLY
    classes: Sequence[str] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    fixed_options: tuple[str, ...] = ("backbone",)
    variant: bool = False
    format: CheckpointFormat | None = None
    data: str = "not stated"
    credit: str = "not stated"
    citation: Citation | None = None
    licence: str = "none stated"
    scores: dict[str, float] = field(default_factory=dict)
    split: Literal["test", "validation"] | None = None
    scored_on: str = ""
    measured: bool = False
    iou: dict[str, float] = field(default_factory=dict)
    closeup_iou: dict[str, float] = field(default_factory=dict)

    @property
    def architecture(self) -> str:
        return self.name.partition(".")[0]

    @property
    def tag(self) -> str:
        return self.name.partition(".")[2]

    @property
    def scores_are(self) -> str:
        """The scores' provenance, such as "reported, on the test split of UrbanLF-Real"."""
        split = f"the {self.split} split" if self.split else "an unnamed split"
        scored_on = self.scored_on or f"{split} of {self.data}"
        return f"{'measured' if self.measured else 'reported'}, on {scored_on}"


TAGS: dict[str, Tag] = {}


def list_tags(architecture: str) -> list[Tag]:
    """Return the tags of `architecture`, the default first."""
    return [tag for tag in TAGS.values() if tag.architecture == architecture]


def get_default_tag(architecture: str) -> Tag | None:
    """Return the tag that `pretrained=True` loads for the bare name `architecture`."""
    return next(iter(list_tags(architecture)), None)

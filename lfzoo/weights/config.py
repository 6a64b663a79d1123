"""The config of a saved model, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from lfzoo.classes import Colour, validate_colours
from lfzoo.errors import WeightsError

FORMAT_VERSION = 1
METADATA_KEY = "lfzoo"
"""The key of the config in the metadata of a safetensors file or a state dict."""


@dataclass(frozen=True)
class ModelConfig:
    """Everything but the tensors that rebuilds a model. Field names are keys of `config.json`.

    Attributes:
        architecture: The name of the registered factory.
        options: The factory's keywords. Defaults are omitted.
        class_names: In the order of the classifier's rows.
        origin: The tag that the weights started from.
        class_colours: None for the default colours.
        licences: The terms of each tag and pretrained part that the weights derive from, by name.
        selection_scenes: Digests of the scenes whose score selected the weights. None if unknown.
    """

    architecture: str
    options: dict[str, Any]
    class_names: tuple[str, ...]
    origin: str | None = None
    class_colours: tuple[Colour, ...] | None = None
    licences: dict[str, str] = field(default_factory=dict)
    selection_scenes: tuple[str, ...] | None = None

    def to_json(self, **extra_fields: str) -> str:
        """Return the content of `config.json`, with `extra_fields` as further keys."""
        content = {"format_version": FORMAT_VERSION, **asdict(self), **extra_fields}
        try:
            return json.dumps(content, indent=2) + "\n"
        except TypeError as error:
            raise WeightsError(
                f"the options of {self.architecture} must be JSON values, but {error}; "
                "let the factory take a string or a number instead"
            ) from error

    def to_metadata(self) -> dict[str, str]:
        """Return metadata that makes a safetensors file or a state dict self-describing."""
        return {METADATA_KEY: self.to_json()}

    @classmethod
    def from_json(cls, text: str | bytes, source: object) -> Self:
        """Parse the output of `to_json`.

        Args:
            text: The JSON text. Unknown keys are ignored.
            source: Where it is from, for the error message.
        """
        try:
            content = json.loads(text)
            if content["format_version"] <= FORMAT_VERSION:
                return cls._from_dict(content)
        except (ValueError, KeyError, TypeError) as error:
            raise WeightsError(
                f"{source} is corrupt, or was not written by lfzoo's save_pretrained ({error!r})"
            ) from error
        raise WeightsError(
            f"{source} has format version {content['format_version']}, and this lfzoo reads up "
            f"to {FORMAT_VERSION}; upgrade lfzoo"
        )

    @classmethod
    def _from_dict(cls, content: dict[str, Any]) -> Self:
        class_names = tuple(content["class_names"])
        colours = content.get("class_colours")
        licences = dict(content.get("licences", {}))
        digests = content.get("selection_scenes")
        return cls(
            architecture=str(content["architecture"]),
            options=dict(content["options"]),
            class_names=class_names,
            origin=content["origin"],
            class_colours=None if colours is None else validate_colours(colours, len(class_names)),
            licences={name: str(licence) for name, licence in licences.items()},
            selection_scenes=None if digests is None else tuple(digests),
        )

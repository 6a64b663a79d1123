"""Build a registered model, and load the weights of a tag, a saved model or a checkpoint file."""

import inspect
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lfzoo.core.registry import is_built_in, is_registered, list_models, resolve_model_name
from lfzoo.core.zoo_model import ZooModel
from lfzoo.errors import LFZooFileNotFoundError, LFZooTypeError, WeightsError
from lfzoo.layers.backbone import skip_backbone_initialisation
from lfzoo.weights.checkpoints import Checkpoint, read_checkpoint
from lfzoo.weights.pretrained import fetch_checkpoint
from lfzoo.weights.serialisation import download_model, read_model_directory
from lfzoo.weights.state_dict import State, load_state_strictly, validate_state
from lfzoo.weights.tags import TAGS, Tag, list_tags


def is_saved_model(name: str | os.PathLike[str]) -> bool:
    """Return whether `name` refers to a saved model. A registered name precedes a directory."""
    if not isinstance(name, str) or name.startswith(("hf-hub:", "local-dir:")):
        return True
    if is_registered(name):
        return False
    return "/" in name or os.sep in name or os.path.exists(os.path.expanduser(name))


def read_saved_model(name: str | os.PathLike[str]) -> Checkpoint:
    """Read `name`: `hf-hub:owner/repo[@revision]`, `local-dir:directory`, a directory or a file."""
    name = os.fspath(name)
    if name.startswith("hf-hub:"):
        repo_id, _, revision = name.removeprefix("hf-hub:").partition("@")
        return Checkpoint.from_saved_model(*download_model(repo_id, revision or None))
    path = Path(name.removeprefix("local-dir:")).expanduser()
    if name.startswith("local-dir:"):
        return Checkpoint.from_saved_model(*read_model_directory(path))
    if not path.exists():
        raise LFZooFileNotFoundError(
            f"{path} does not exist; expected a saved model's or a run's directory, "
            "hf-hub:OWNER/REPO, or a name from `lfzoo list`"
        )
    return read_checkpoint(path)


def get_default_options(name: str) -> dict[str, Any]:
    """Return the options of the tag `name`, or of the architecture's first non-variant tag."""
    tag = TAGS.get(name) or next((tag for tag in list_tags(name) if not tag.variant), None)
    return dict(tag.options) if tag else {}


def build_model(name: str, options: dict[str, Any], num_classes: int | None = None) -> Any:
    """Call a registered factory.

    Args:
        name: `architecture` or `architecture.tag`. The tag's options are not added.
        options: The factory's keywords.
        num_classes: By default the factory's.

    Returns:
        The `LightFieldModel`.
    """
    factory, _ = resolve_model_name(name)
    accepts_class_count = any(
        parameter.name == "num_classes" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(factory).parameters.values()
    )
    keywords = dict(options)
    if accepts_class_count and num_classes is not None:
        keywords["num_classes"] = num_classes
    try:
        model = factory(**keywords)
    except TypeError as error:
        if isinstance(error, LFZooTypeError) or ("argument" not in str(error) and not options):
            raise
        raise LFZooTypeError(
            f"{name} does not take the options {keywords}: {error}; see its page in docs/"
        ) from error
    if not isinstance(model, ZooModel):
        raise LFZooTypeError(f"{name} must return a LightFieldModel, got {type(model).__name__}")
    if num_classes is not None:
        model.set_classes(num_classes)
    model.record_factory(name.partition(".")[0], options)
    return model


def _build_from_config(name: str, options: dict[str, Any], class_count: int | None) -> ZooModel:
    """As `build_model`. A config has `freeze_backbone` even if a user's factory lacks it."""
    try:
        return build_model(name, options, class_count)
    except LFZooTypeError as error:
        if "argument 'freeze_backbone'" not in str(error):
            raise
    factory_options = {key: value for key, value in options.items() if key != "freeze_backbone"}
    model: ZooModel = build_model(name, factory_options, class_count)
    model.backbone.freeze(options["freeze_backbone"])
    return model


def _build_for_checkpoint(
    name: str, options: dict[str, Any], checkpoint: Checkpoint, source: object
) -> tuple[ZooModel, State]:
    """Return a model with the checkpoint's options and classes, and the tensors to load into it."""
    config = checkpoint.config
    class_names = checkpoint.class_names
    if config and ":" in str(config.options.get("backbone", "")):  # timm would read that source
        raise WeightsError(
            f"{source} has backbone={config.options['backbone']!r}; expected one of timm's names"
        )
    if config and config.architecture == name.partition(".")[0]:
        options = config.options | options
    build = _build_from_config if config else build_model
    model = build(name, options, len(class_names) if class_names else None)
    state = checkpoint.extract_state(model.state_dict(), source)

    options_with_inferred = model.infer_options(state) | options
    class_count = model.num_classes
    classifier_keys = [f"{path}.weight" for path in model.list_classifier_paths()]
    if not checkpoint.is_saved_model and classifier_keys and classifier_keys[0] in state:
        class_count = len(state[classifier_keys[0]])
    if options_with_inferred != options or class_count != model.num_classes:
        model = build(name, options_with_inferred, class_count)

    if class_names and len(set(class_names)) == class_count:
        model.name_classes(class_names, config.class_colours if config else None)
    if config:
        model.origin = config.origin
        model.licences |= config.licences
        model.selection_scenes = config.selection_scenes
    return model, state


def restore_model(
    name: str,
    options: dict[str, Any],
    checkpoint: Checkpoint,
    source: object,
    *,
    add_pretrained_parts: bool = False,
) -> Any:
    """Build a model and load every tensor from a checkpoint, or raise.

    Args:
        name: `architecture` or `architecture.tag`.
        options: The factory's keywords. They take precedence over the checkpoint's config.
        checkpoint: The weights.
        source: Where they are from, for error messages.
        add_pretrained_parts: Whether the pretrained parts supply tensors that the checkpoint omits.

    Returns:
        The `LightFieldModel`, in eval mode.
    """
    # Every random value is overwritten, so the caller's generator must not advance.
    with torch.random.fork_rng(devices=[]), skip_backbone_initialisation():
        model, state = _build_for_checkpoint(name, options, checkpoint, source)
    if add_pretrained_parts:
        paths = {module: path for path, module in model.named_modules()}
        for part in model.pretrained_parts():
            prefix = f"{paths[part.module]}.".lstrip(".")
            model.licences[part.name or paths[part.module]] = part.licence
            if not part.module.state_dict(prefix=prefix).keys() <= state.keys():
                part_state = part.published_state()
                state = {prefix + key: tensor for key, tensor in part_state.items()} | state
    load_state_strictly(model, state, source, name)
    return model.eval()


def validate_tag_checkpoint(tag: Tag, checkpoint: Checkpoint, source: object) -> None:
    """Raise unless `checkpoint`, read from `source`, has the keys and shapes of `tag`."""
    with torch.device("meta"):
        model, state = _build_for_checkpoint(tag.architecture, tag.options, checkpoint, source)
    validate_state(model.state_dict(), state, source, tag.architecture)
    if tag.classes and len(tag.classes) != model.num_classes:
        raise WeightsError(
            f"{source} has {model.num_classes} classes, but {tag.name} has {len(tag.classes)}; "
            "load it with checkpoint_path"
        )


def load_pretrained_model(name: str, options: dict[str, Any]) -> Any:
    """Return the model `name` with its tag's weights. `options` take precedence over the tag's."""
    _, tag = resolve_model_name(name)
    if tag is None:
        raise WeightsError(
            f"{name} has no pretrained weights; use pretrained_backbone=True and train it, "
            f"or choose one of {', '.join(list_models(pretrained=True))}"
        )
    for option in tag.fixed_options:
        if option in options and options[option] != tag.options.get(option):
            raise WeightsError(
                f"the weights of {tag.name} are valid only for its own {option}, "
                f"got {option}={options[option]!r}; omit that option"
            )
    checkpoint = fetch_checkpoint(
        tag, lambda checkpoint: validate_tag_checkpoint(tag, checkpoint, "the downloaded file")
    )
    if tag.classes:
        checkpoint = replace(checkpoint, class_names=tuple(tag.classes))
    model = restore_model(
        tag.architecture,
        tag.options | options,
        checkpoint,
        tag.name,
        add_pretrained_parts=tag.source.omits_pretrained_parts,
    )
    if tag.classes and model.class_names != tuple(tag.classes):
        raise WeightsError(
            f"{tag.name} names {len(tag.classes)} classes, but its file has {model.num_classes}"
        )
    model.origin = tag.name
    model.licences = {tag.name: tag.licence, **model.licences}
    return model


def list_format_tags(checkpoint: Checkpoint) -> list[Tag]:
    """Return the tags that have the architecture and format of `checkpoint`."""
    return [
        tag
        for tag in list_tags(checkpoint.architecture or "")
        if checkpoint.format and tag.format and tag.format.name == checkpoint.format.name
    ]


def find_matching_tags(checkpoint: Checkpoint, path: Path) -> list[Tag]:
    """Return the tags that `checkpoint` can be: by its content, then its run's name or `path`."""
    tags = list_format_tags(checkpoint)
    tags = [tag for tag in tags if tag.format and tag.format.may_be(checkpoint, tag)]
    for text in (checkpoint.run, path.name, str(path.absolute())):
        tags = [tag for tag in tags if tag.source.matches_name(text)] or tags
    return tags


def _resolve_file_options(
    name: str, options: dict[str, Any], checkpoint: Checkpoint, path: Path
) -> dict[str, Any]:
    """Return the options of a file without a config, from `name` or the tags that it matches."""
    matching_tags = find_matching_tags(checkpoint, path)
    candidate_tags = matching_tags or list_format_tags(checkpoint)
    candidates = [tag.options | options for tag in candidate_tags]
    candidate_names = " and ".join(tag.name for tag in candidate_tags)
    named_options = get_default_options(name) | options
    if named_tag := TAGS.get(name):
        is_excluded = checkpoint.format and not checkpoint.format.may_be(checkpoint, named_tag)
        if is_excluded and matching_tags and named_options not in candidates:
            raise WeightsError(
                f"by its shapes or its run's name, {path} matches {candidate_names}, not {name}; "
                "use that name"
            )
        return named_options
    if any(candidate != candidates[0] for candidate in candidates):
        raise WeightsError(
            f"{path} matches {candidate_names}, which have different options; "
            "pass the name with its tag, or the options"
        )
    return candidates[0] if candidates else named_options


def load_checkpoint_file(
    name: str, path: Path, options: dict[str, Any], class_names: Sequence[str] | None = None
) -> Any:
    """Build a model and load every tensor from a file, or raise.

    Args:
        name: `architecture` or `architecture.tag`.
        path: Anything that `read_checkpoint` reads.
        options: The factory's keywords.
        class_names: The names of the classifier's rows, if neither the file nor a tag has them.

    Returns:
        The `LightFieldModel`, in eval mode.
    """
    resolve_model_name(name)
    architecture = name.partition(".")[0]
    checkpoint = read_checkpoint(path)
    config = checkpoint.config
    file_architecture = checkpoint.architecture
    # A user's factory is exempt: it may reproduce an edit that was made to a built-in model.
    if config and is_built_in(architecture):
        file_architecture = file_architecture or config.architecture
    if file_architecture and file_architecture != architecture:
        raise WeightsError(
            f"{path} contains the weights of {file_architecture}, not of {architecture}; "
            "use that name, or load the compatible tensors with init_from"
        )
    if config and config.architecture == architecture:
        tag_options = TAGS[name].options if name in TAGS else {}
        return restore_model(name, tag_options | options, checkpoint, path)

    try:
        file_options = _resolve_file_options(name, options, checkpoint, path)
        model = restore_model(name, file_options, checkpoint, path)
    except WeightsError:
        # The file may have been trained from a variant's weights.
        for variant in (tag for tag in list_tags(name) if tag.variant):
            with suppress(WeightsError):
                model = restore_model(name, variant.options | options, checkpoint, path)
                break
        else:
            raise
    if matching_tags := find_matching_tags(checkpoint, path):
        class_names = matching_tags[0].classes
    if not checkpoint.class_names and class_names and len(class_names) == model.num_classes:
        model.name_classes(class_names)
    return model

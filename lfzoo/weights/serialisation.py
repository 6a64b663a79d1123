"""A saved model, in a directory or on the Hub: `config.json`, `model.safetensors` and a card."""

import json
import tempfile
from pathlib import Path

from lfzoo.errors import LFZooFileNotFoundError
from lfzoo.io.atomic import write_directory
from lfzoo.weights import hub
from lfzoo.weights.config import METADATA_KEY, ModelConfig
from lfzoo.weights.state_dict import State, read_metadata, read_safetensors, write_safetensors

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
CARD_FILE = "README.md"


def write_model_directory(
    config: ModelConfig, state: State, model_card: str, directory: Path, *, overwrite: bool = False
) -> None:
    """Write a saved model.

    Args:
        config: The model's config.
        state: Its state dict.
        model_card: The text of its README. An unmanaged README is preserved unless `overwrite`.
        directory: The destination.
        overwrite: Whether to replace files that the directory's manifest does not list.
    """
    metadata = config.to_metadata()
    names = [CONFIG_FILE, WEIGHTS_FILE]
    with write_directory(
        directory, "model", names=names, optional=[CARD_FILE], overwrite=overwrite
    ) as staging_directory:
        write_safetensors(state, staging_directory / WEIGHTS_FILE, metadata)
        checksum = read_metadata(staging_directory / WEIGHTS_FILE)["crc32"]
        (staging_directory / CONFIG_FILE).write_text(
            config.to_json(weights_crc32=checksum), "utf-8"
        )
        (staging_directory / CARD_FILE).write_text(model_card, "utf-8")


def upload_model(
    config: ModelConfig,
    state: State,
    model_card: str,
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | None = None,
    overwrite: bool = False,
) -> str:
    """Upload the files of `write_model_directory`, and return the revision.

    See `hub.upload_directory` for `repo_id` and the keywords.
    """
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_model_directory(config, state, model_card, directory)
        return hub.upload_directory(
            directory, repo_id, [CARD_FILE], private=private, token=token, overwrite=overwrite
        )


def read_embedded_config(path: Path) -> ModelConfig | None:
    """Return the config in the metadata of the safetensors file `path`, if it has one."""
    text = read_metadata(path).get(METADATA_KEY)
    return ModelConfig.from_json(text, path) if text else None


def read_model_directory(directory: Path) -> tuple[ModelConfig, State]:
    """Read the saved model in `directory`, or the best model if it is a run directory."""
    if not (directory / WEIGHTS_FILE).exists() and (directory / "best").is_dir():
        directory = directory / "best"
    config_path = directory / CONFIG_FILE
    weights_path = directory / WEIGHTS_FILE
    for path in (config_path, weights_path):
        if not path.is_file():
            raise LFZooFileNotFoundError(
                f"{path} does not exist; expected a directory written by save_pretrained, "
                "or that of a training run that has been validated"
            )
    config_text = config_path.read_bytes()
    config = ModelConfig.from_json(config_text, config_path)
    checksum = read_metadata(weights_path).get("crc32")
    if json.loads(config_text).get("weights_crc32", checksum) != checksum:
        # The files are from different saves, as after a kill. The embedded config is authoritative.
        config = read_embedded_config(weights_path) or config
    return config, read_safetensors(weights_path)


def download_model(repo_id: str, revision: str | None) -> tuple[ModelConfig, State]:
    """Read the saved model in the Hub repository `repo_id`. No other file is downloaded."""
    config_path = hub.download_file(repo_id, CONFIG_FILE, revision)
    config = ModelConfig.from_json(config_path.read_bytes(), f"{CONFIG_FILE} of {repo_id}")
    # The cache names the directory after the commit, so both files come from the same commit.
    weights_path = hub.download_file(repo_id, WEIGHTS_FILE, config_path.parent.name)
    return config, read_safetensors(weights_path)

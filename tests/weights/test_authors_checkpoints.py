"""The authors' checkpoints: from Google Drive, through `lfzoo convert`, and as files."""

import io
import json
import multiprocessing
import os
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import pytest
import safetensors.torch
import torch

import lfzoo
import lfzoo.models
from lfzoo import LFZooError
from lfzoo.weights import DriveFile, pretrained
from lfzoo.weights.hub import get_cache_directory
from lfzoo.weights.state_dict import validate_state
from lfzoo.weights.tags import TAGS

TAG = TAGS["lf_ienet4_res50.urbanlf_syn"]
AUTHORS_STATE = {"decode_head.conv_seg.weight": torch.arange(2000.0)}
CONVERTED_STATE = {"classifier.weight": torch.arange(2000.0)}
AUTHORS_TAGS = [tag for tag in TAGS.values() if isinstance(tag.source, DriveFile)]


def get_run_name(tag):
    return PurePath(tag.source.path).parent.name


def encode_checkpoint(state, **meta_fields):
    buffer = io.BytesIO()
    meta = {"best_score": np.float64(0.78), "seed": None, **meta_fields}
    torch.save(
        {"state_dict": state, "optimizer": {"state": {0: torch.ones(9000)}}, "meta": meta}, buffer
    )
    return buffer.getvalue()


def fetch_state():
    def validate_download(checkpoint):
        validate_state(
            CONVERTED_STATE, checkpoint.extract_state(CONVERTED_STATE, "file"), "file", "model"
        )

    return pretrained.fetch_checkpoint(TAG, validate_download).extract_state(
        CONVERTED_STATE, "file"
    )


@pytest.fixture
def authors_drive(drive):
    drive.files = {f"{get_run_name(tag)}/best_mIoU.pth": b"another run" for tag in AUTHORS_TAGS}
    drive.files[f"{get_run_name(TAG)}/best_mIoU.pth"] = encode_checkpoint(AUTHORS_STATE)
    drive.files[f"{get_run_name(TAG)}/iter_80000.pth"] = b"a snapshot"
    return drive


def test_downloads_one_file_once_and_drops_optimiser_state(authors_drive, caplog):
    torch.testing.assert_close(fetch_state(), CONVERTED_STATE)
    assert str(TAG.source) in caplog.text
    assert authors_drive.sent_paths == [f"{get_run_name(TAG)}/best_mIoU.pth"]
    assert pretrained.get_cache_path(TAG).stat().st_size < 9000
    authors_drive.requests.clear()
    torch.testing.assert_close(fetch_state(), CONVERTED_STATE)
    assert not authors_drive.requests


@pytest.mark.parametrize(
    "path_template", ["{}/best_mIoU.pth", "ckpt/{}/best_mIoU_iter_76000.pth", "{}.pth"]
)
@pytest.mark.parametrize("method_name", ["LF_IENet", "lf-ienet", "lfsadiscarangernnet"])
def test_each_of_twelve_runs_matches_only_its_own_path(path_template, method_name):
    assert len(AUTHORS_TAGS) == 12
    listing = [
        path_template.format(get_run_name(tag).replace("LF_IENet", method_name))
        for tag in AUTHORS_TAGS
    ]
    assert [tag.source.find_candidates(listing) for tag in AUTHORS_TAGS] == [
        [path] for path in listing
    ]


def test_downloads_latest_of_several_best_files(drive):
    run_name = get_run_name(TAG).replace("LF_IENet", "lfsadiscarangernnet")
    names = ["best_mIoU_iter_8000.pth", "best_mIoU_iter_9000.pth", "iter_80000.pth", "latest.pth"]
    drive.files = {f"{run_name}/{name}": b"another" for name in names}
    drive.files[f"{run_name}/best_mIoU_iter_76000.pth"] = encode_checkpoint(AUTHORS_STATE)
    torch.testing.assert_close(fetch_state(), CONVERTED_STATE)
    assert drive.sent_paths == [f"{run_name}/best_mIoU_iter_76000.pth"]


@pytest.mark.parametrize(
    ("fault_name", "expected_cause"),
    [
        ("quota", "Too many users"),
        ("page as file", "not a checkpoint"),
        ("truncated", "Download is incomplete"),
        ("full disk", "No space left"),
        ("other weights", "does not match"),
        ("not listed", "lists no checkpoint"),
        ("offline", "HF_HUB_OFFLINE"),
    ],
)
def test_failed_download_has_hint_and_leaves_no_file(
    fault_name, expected_cause, authors_drive, monkeypatch
):
    def raise_disk_full(_, path, __):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    valid_files = dict(authors_drive.files)
    authors_drive.fault = fault_name
    with monkeypatch.context() as patch:
        if fault_name == "full disk":
            patch.setattr(safetensors.torch, "save_file", raise_disk_full)
        elif fault_name == "offline":
            patch.setenv("HF_HUB_OFFLINE", "1")
        elif fault_name == "other weights":
            authors_drive.files[f"{get_run_name(TAG)}/best_mIoU.pth"] = encode_checkpoint(
                {"decode_head.x": torch.ones(1)}
            )
        elif fault_name == "not listed":
            del authors_drive.files[f"{get_run_name(TAG)}/best_mIoU.pth"]
        with pytest.raises(LFZooError, match=expected_cause) as raised:
            fetch_state()
    for hint in (
        str(TAG.source),
        get_run_name(TAG),
        f"lfzoo convert best_mIoU.pth --tag {TAG.name}",
        "lf_prism_vits.street",
    ):
        assert hint in str(raised.value)
    assert {file.suffix for file in pretrained.get_cache_path(TAG).parent.glob("*")} <= {".lock"}
    assert bool(authors_drive.requests) == (fault_name != "offline")
    authors_drive.files = valid_files
    authors_drive.fault = None
    torch.testing.assert_close(fetch_state(), CONVERTED_STATE)


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda data: data[:-100], lambda data: data[:-5] + b"\xff" + data[-4:]]
)
def test_corrupt_cache_entry_is_downloaded_again(corrupt_bytes, authors_drive):
    fetch_state()
    pretrained.get_cache_path(TAG).write_bytes(
        corrupt_bytes(pretrained.get_cache_path(TAG).read_bytes())
    )
    torch.testing.assert_close(fetch_state(), CONVERTED_STATE)
    assert len(authors_drive.sent_paths) == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_processes_share_one_download(authors_drive):
    processes = [multiprocessing.get_context("fork").Process(target=fetch_state) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 0]
    assert len(authors_drive.sent_paths) == 1


def test_checkpoint_cannot_run_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "bad.pth").write_bytes(encode_checkpoint(AUTHORS_STATE, hook=DirectoryCreator()))
    with pytest.raises(LFZooError, match="never loaded"):
        lfzoo.create_model("lf_ienet4_res50", checkpoint_path=tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


def create_constant_state(shared, parity_name):
    """Return a state dict with the authors' keys and shapes, and one element for each storage."""
    shapes = json.loads((shared / "parity" / parity_name / "keys.json").read_text())
    return {key: torch.full((), 0.5).expand(shape) for key, shape in shapes.items()}


def test_convert_enables_pretrained_without_network(shared, run_cli, drive, tmp_path):
    file = tmp_path / "best_mIoU.pth"
    file.write_bytes(encode_checkpoint(create_constant_state(shared, "lf_ienet4_res50")))
    assert (
        "--tag lf_ienet4_res50.urbanlf_real or --tag lf_ienet4_res50.urbanlf_syn"
        in run_cli("convert", file)[0]
    )
    assert (
        "is not lf_ienet3_hr48.urbanlf_syn"
        in run_cli("convert", file, "--tag", "lf_ienet3_hr48.urbanlf_syn")[0]
    )
    assert run_cli("convert", file, "--tag", "urbanlf_real")[0] == 0
    model = lfzoo.create_model("lf_ienet4_res50", pretrained=True)
    assert all((parameter == 0.5).all() for parameter in model.parameters())
    assert not drive.requests


@pytest.mark.parametrize(
    ("parity_name", "run_name", "tag"),
    [
        ("lf_ienetpp3_hr48_real", "", "lf_ienetpp3_hr48.urbanlf_real"),
        (
            "lf_ienetpp3_res101",
            "lfienetplusrefine_ref3_r101-d8_480x480_80k_UrbanLF_Syn_Big_dis.py",
            "lf_ienetpp3_res101.urbanlf_syn_big",
        ),
    ],
)
def test_convert_needs_no_tag_if_file_identifies_it(
    parity_name, run_name, tag, shared, run_cli, tmp_path
):
    (tmp_path / "a.pth").write_bytes(
        encode_checkpoint(create_constant_state(shared, parity_name), exp_name=run_name)
    )
    assert f'create_model("{tag}"' in run_cli("convert", tmp_path / "a.pth")[1]


@pytest.mark.parametrize(
    ("run_name", "directory"),
    [
        ("lfsadiscarangernnet_r50-d8_480x480_80k_UrbanLF_Syn.py", "downloads"),
        ("LF_IENet_r50-d8_480x480_80k_UrbanLF_Syn.py", "LF_IENet_r50-d8_432x432_80k_UrbanLF_Real"),
        ("other_name_160k_UrbanLF_Syn.py", "downloads"),
        ("", "lfsadiscarangernnet_r50-d8_480x480_80k_UrbanLF_Syn"),
    ],
)
def test_convert_rejects_syn_file_as_real(run_name, directory, shared, run_cli, tmp_path):
    file = tmp_path / directory / "best_mIoU.pth"
    file.parent.mkdir()
    file.write_bytes(
        encode_checkpoint(create_constant_state(shared, "lf_ienet4_res50"), exp_name=run_name)
    )
    message = run_cli("convert", file, "--tag", "urbanlf_real")[0]
    assert "is not urbanlf_real" in message and f"--tag {TAG.name}" in message
    assert not get_cache_directory().exists()


def test_run_is_not_loaded_with_another_setting(shared, tmp_path):
    state = create_constant_state(shared, "lf_ienetpp3_res101")
    file = tmp_path / "a.pth"
    file.write_bytes(encode_checkpoint(state, exp_name="x_UrbanLF_Syn_Big.py"))
    with pytest.raises(LFZooError, match=r"matches lf_ienetpp3_res101\.urbanlf_syn_big, not"):
        lfzoo.create_model("lf_ienetpp3_res101.urbanlf_syn_small", checkpoint_path=file)
    model = lfzoo.create_model("lf_ienetpp3_res101", checkpoint_path=file)
    assert model.options == {"setting": "syn_big"}


def test_invalid_files_are_rejected_with_cause(shared, run_cli, tmp_path):
    file = tmp_path / "custom.pth"
    state = create_constant_state(shared, "lf_ienetpp3_res101")
    file.write_bytes(encode_checkpoint(state))
    with pytest.raises(LFZooError, match="pass the name with its tag"):
        lfzoo.create_model("lf_ienetpp3_res101", checkpoint_path=file)
    with pytest.raises(LFZooError, match="weights of lf_ienetpp3_res101, not of lf_ienet3_hr48"):
        lfzoo.create_model("lf_ienet3_hr48", checkpoint_path=file)
    del state["decode_head.conv_seg.bias"]
    for content, message in (
        (encode_checkpoint(state), "does not match lf_ienetpp3_res101: 1 tensors missing"),
        (encode_checkpoint(state)[:-2000], "is truncated"),
        (encode_checkpoint({"fc.weight": torch.ones(1)}), "is not a checkpoint of "),
    ):
        file.write_bytes(content)
        assert f"custom.pth {message}" in run_cli("convert", file, "--tag", "urbanlf_syn_big")[0]
    assert not get_cache_directory().exists()


def test_corrupt_bundled_file_is_rejected(monkeypatch):
    name = "lf_prism_vits.street"
    monkeypatch.setitem(
        TAGS, name, replace(TAGS[name], source=replace(TAGS[name].source, sha256="0"))
    )
    with pytest.raises(LFZooError, match="missing or corrupt"):
        lfzoo.create_model(name, pretrained=True)

import errno
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lfzoo import LFZooError
from lfzoo.io.atomic import (
    check_replaceable,
    list_managed_files,
    remove_temporary_files,
    write_atomically,
    write_directory,
    write_file,
)


def write_output(directory, files, output_type="report", **options):
    with write_directory(directory, output_type, **options) as staging_directory:
        for name, text in files.items():
            (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).write_text(text)


def read_files(directory):
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*")}
    return {
        name: path.read_text()
        for name, path in paths.items()
        if path.is_file() and not name.startswith(".")
    }


@pytest.fixture
def mixed_directory(tmp_path):
    """Contains the managed file `a`, and one unmanaged entry of each type."""
    write_output(tmp_path, {"a": "1", "edited": "1"})
    write_output(tmp_path, {"weights": "1"}, "model")
    (tmp_path / "edited").write_text("2")
    (tmp_path / "unlisted").write_text("user")
    (tmp_path / "broken_link").symlink_to("missing")
    (tmp_path / "link").symlink_to("unlisted")
    (tmp_path / "directory").mkdir()
    (tmp_path / "directory_link").symlink_to("directory")
    return tmp_path


REPLACEABLE_NAMES = ["edited", "unlisted", "weights", "broken_link", "link"]
IRREPLACEABLE_NAMES = ["directory", "unlisted/a", "directory_link/a", "broken_link/a"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_write_deletes_stale_output_and_preserves_user_files(tmp_path, overwrite):
    write_output(tmp_path, {"a": "1", "worst/x/b": "1", "worst/y/b": "1", "edited": "1"})
    write_output(tmp_path, {"weights": "1"}, "model")
    (tmp_path / "worst/y/notes").write_text("user")
    (tmp_path / "edited").write_text("user")
    write_output(tmp_path, {"a": "2"}, overwrite=overwrite)
    expected = {"a": "2", "worst/y/notes": "user", "edited": "user", "weights": "1"}
    assert read_files(tmp_path) == expected
    assert not (tmp_path / "worst/x").exists()


@pytest.mark.parametrize("name", REPLACEABLE_NAMES + IRREPLACEABLE_NAMES)
def test_unmanaged_file_aborts_the_write(mixed_directory, name):
    expected = read_files(mixed_directory)
    with pytest.raises(FileExistsError, match=f"contains {name.split('/')[0]}, .*--overwrite"):
        write_output(mixed_directory, {"a": "3", name: "3"})
    assert read_files(mixed_directory) == expected
    assert not list(mixed_directory.glob(".partial-*"))


@pytest.mark.parametrize("name", REPLACEABLE_NAMES)
def test_overwrite_replaces_only_the_named_file_and_then_manages_it(mixed_directory, name):
    write_output(mixed_directory, {"a": "3", name: "3"}, overwrite=True)
    assert list_managed_files(mixed_directory, "report") == {"a", name}
    assert (mixed_directory / "unlisted").read_text() == ("3" if name == "unlisted" else "user")
    write_output(mixed_directory, {name: "4"})
    assert (mixed_directory / name).read_text() == "4"


@pytest.mark.parametrize("name", IRREPLACEABLE_NAMES)
def test_overwrite_never_replaces_a_directory_or_follows_a_link(mixed_directory, name):
    expected = read_files(mixed_directory)
    with pytest.raises(FileExistsError, match="only regular files"):
        write_output(mixed_directory, {"a": "3", name: "3"}, overwrite=True)
    assert read_files(mixed_directory) == expected


def test_optional_file_is_skipped_if_unmanaged_unless_overwritten(tmp_path, caplog):
    for text in "12":
        write_output(tmp_path, {"card": text}, optional=["card"])
    assert read_files(tmp_path) == {"card": "2"}
    (tmp_path / "card").write_text("user")
    write_output(tmp_path, {"a": "3", "card": "3"}, optional=["card"])
    assert read_files(tmp_path) == {"a": "3", "card": "user"}
    assert str(tmp_path / "card") in caplog.text
    write_output(tmp_path, {"card": "4"}, optional=["card"], overwrite=True)
    assert read_files(tmp_path) == {"card": "4"}


@pytest.mark.parametrize("manifest", [None, "", "[]", '{"files": 1}', '{"files": [["a", []]]}'])
def test_output_without_a_valid_manifest_is_unmanaged(tmp_path, manifest):
    write_output(tmp_path, {"a": "1"})
    (tmp_path / ".lfzoo-report.json").unlink()
    if manifest is not None:
        (tmp_path / ".lfzoo-report.json").write_text(manifest)
    with pytest.raises(FileExistsError, match="contains a"):
        write_output(tmp_path, {"a": "1"})


def test_file_created_during_the_write_is_preserved(tmp_path):
    with pytest.raises(FileExistsError), write_file(tmp_path / "a") as temporary_path:
        temporary_path.write_text("1")
        (tmp_path / "a").write_text("user")
    assert read_files(tmp_path) == {"a": "user"}


def test_write_file_detects_a_conflict_before_the_block_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for text in "12":
        with write_file("~/new/a") as temporary_path:
            temporary_path.write_text(text)
    assert (tmp_path / "new/a").read_text() == "2"
    with pytest.raises(FileExistsError, match="contains a"), write_file("~/new/a", "other"):
        pytest.fail("the block ran")
    (tmp_path / "new/a").write_text("user")
    with pytest.raises(FileExistsError, match="contains a"), write_file("~/new/a"):
        pytest.fail("the block ran")
    with write_file("~/new/a", overwrite=True) as temporary_path:
        temporary_path.write_text("3")
    assert (tmp_path / "new/a").read_text() == "3"


@pytest.mark.parametrize("name", ["file", "file/nested"])
def test_destination_inside_a_file_is_rejected_before_any_work(tmp_path, name):
    (tmp_path / "file").write_text("user")
    with pytest.raises(LFZooError, match="file is not a directory"):
        check_replaceable(tmp_path / name, "report", ["a"], overwrite=True)


def test_failed_block_changes_nothing_and_raises_its_own_error(tmp_path):
    write_output(tmp_path, {"a": "1"})
    with pytest.raises(KeyError), write_directory(tmp_path, "report") as staging_directory:
        (staging_directory / "a").write_text("2")
        raise KeyError
    assert sorted(os.listdir(tmp_path)) == [".lfzoo-report.json", "a"]
    assert read_files(tmp_path) == {"a": "1"}


def test_manifest_entries_outside_the_directory_are_ignored(tmp_path):
    write_output(tmp_path / "out", {"a": "1"})
    (tmp_path / "a").write_text("1")
    (tmp_path / "out/up").symlink_to(tmp_path)
    manifest_path = tmp_path / "out/.lfzoo-report.json"
    checksum = json.loads(manifest_path.read_text())["files"][0][1]
    names = ["../a", str(tmp_path / "a"), "up/a"]
    manifest_path.write_text(json.dumps({"files": [[name, checksum] for name in names]}))
    write_output(tmp_path / "out", {"b": "1"})
    assert (tmp_path / "a").exists()


def test_write_completes_after_a_kill_at_any_step(tmp_path, monkeypatch):
    directory = tmp_path / "out"
    snapshots = []
    counter = itertools.count()
    write_output(directory, {"a": "1", "b": "1", "old/c": "1"})

    def add_snapshot(path_method):
        def call_method(*args, **options):
            snapshots.append(shutil.copytree(directory, tmp_path / str(next(counter))))
            return path_method(*args, **options)

        return call_method

    with monkeypatch.context() as patch:
        for method_name in ("replace", "unlink"):
            patch.setattr(Path, method_name, add_snapshot(getattr(Path, method_name)))
        write_output(directory, {"a": "2", "b": "2", "d": "2"})
    assert len(snapshots) >= 6
    for snapshot in snapshots:
        assert {"a", "b"} <= set(read_files(snapshot))
        remove_temporary_files(snapshot)
        write_output(snapshot, {"a": "3"})
        assert sorted(os.listdir(snapshot)) == [".lfzoo-report.json", "a"]


def test_concurrent_writes_leave_one_complete_output(tmp_path):
    outputs = [dict.fromkeys("abc", str(index)) for index in range(16)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda files: write_output(tmp_path / "out", files), outputs))
    assert read_files(tmp_path / "out") in outputs


@pytest.mark.parametrize("open_writer", [write_file, write_atomically])
def test_full_disk_is_reported_and_preserves_the_previous_file(tmp_path, open_writer):
    class FullDisk:
        free_bytes = 2000

        def write(self, buffer):
            self.free_bytes -= len(buffer)
            if self.free_bytes < 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return len(buffer)

        def flush(self):
            pass

    with open_writer(tmp_path / "a") as temporary_path:
        temporary_path.write_text("1")
    with pytest.raises(LFZooError, match="disk is full"), open_writer(tmp_path / "a") as path:
        path.write_text("2")
        torch.save(torch.zeros(10_000), FullDisk())
    assert read_files(tmp_path) == {"a": "1"}

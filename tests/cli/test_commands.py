import pytest
from helpers import create_plane, create_small_model, run_python, write_views


@pytest.fixture
def model(tmp_path):
    create_small_model("lf_prism_vits").save_pretrained(tmp_path / "model")
    return ("--model", f"local-dir:{tmp_path / 'model'}", "--output", tmp_path / "out")


def test_help_does_not_import_torch():
    process = run_python("-X", "importtime", "-m", "lfzoo", "--help")
    assert "segment" in process.stdout
    assert "lfzoo.cli" in process.stderr and "torch" not in process.stderr


def test_error_has_no_traceback_and_leaves_no_output(tmp_path):
    process = run_python("-m", "lfzoo", "segment", "nowhere", cwd=tmp_path)
    assert process.returncode == 1 and process.stderr.startswith("error: nowhere does not exist")
    assert not list(tmp_path.iterdir())


def test_list_shows_models_and_weights(run_cli):
    lines = run_cli("list")[1].splitlines()
    assert any(line.startswith("lf_prism_vits.street") and "measured" in line for line in lines)
    assert any(
        line.startswith("lf_ienet3_hr48.urbanlf_real") and "79.2 mIoU reported" in line
        for line in lines
    )
    assert "no model matches" in run_cli("list", "unet")[0]


def test_segment_reads_numbered_photos_as_scenes_with_grid_1x1(model, run_cli, tmp_path):
    write_views(tmp_path / "in", create_plane(1, grid=(1, 2)), "IMG_{}{}.jpg".format)
    assert run_cli("segment", tmp_path / "in", "--grid", "1x1", *model)[0] == 0
    assert sorted(directory.name for directory in (tmp_path / "out").iterdir()) == [
        "IMG_00",
        "IMG_01",
    ]


def test_help_lists_maintainer_commands_separately(run_cli):
    user_section, maintainer_section = run_cli("--help")[1].split("Commands for maintainers:")
    assert "segment " in user_section and "rebuild" not in user_section
    assert "rebuild" in maintainer_section


def test_script_flushes_output_and_runs_exit_handlers(tmp_path):
    (tmp_path / "plugin.py").write_text("import atexit\natexit.register(print, 'exit handler')")
    process = run_python("-m", "lfzoo", "--import", tmp_path / "plugin.py", "list", "--help")
    assert process.returncode == 0 and process.stdout.endswith("exit handler\n")

import json

import pytest
from helpers import create_plane, write_views
from PIL import Image


def test_inspect_reports_the_geometry(run_cli, tmp_path):
    scene = write_views(tmp_path / "scene", create_plane(2, (96, 128), (3, 5)))
    status, output = run_cli("inspect", scene, "--json", "--output", tmp_path / "figure.png")
    report = json.loads(output)
    assert status == 0
    assert (report["grid"], report["width"], report["height"]) == ([3, 5], 128, 96)
    assert (report["bit_depth"], report["alignment"]) == (8, "aligned")
    assert report["disparity_range"] == pytest.approx([2, 2], abs=0.15)
    assert Image.open(tmp_path / "figure.png").width > 1000


@pytest.mark.parametrize(("shift", "expected"), [(2, "2.00 pixels"), (9, "need rectification")])
def test_inspect_reports_misalignment(run_cli, tmp_path, shift, expected):
    lf = create_plane(3, (96, 128), (1, 2))
    lf[0, 0] = lf[0, 0].roll(shift, dims=-2)
    status, output = run_cli(
        "inspect", write_views(tmp_path / "scene", lf), "--orientation", "keep"
    )
    assert status == 0 and expected in output


def test_inspect_accepts_a_photo(run_cli, tmp_path):
    photo = write_views(tmp_path, create_plane(0, grid=(1, 1))) / "1_1.png"
    output = run_cli("inspect", photo, "--grid", "1x1", "--json", "--output", tmp_path / "a.png")[1]
    report = json.loads(output)
    assert (report["grid"], report["disparity_range"]) == ([1, 1], None)


def test_inspect_replaces_a_user_file_only_with_overwrite(run_cli, tmp_path):
    scene = write_views(tmp_path / "scene", create_plane(1, grid=(3, 3)))
    figure_path = tmp_path / "figure.png"
    figure_path.write_bytes(b"user data")
    assert "--overwrite" in run_cli("inspect", scene, "--output", figure_path)[0]
    assert figure_path.read_bytes() == b"user data"
    assert run_cli("inspect", scene, "--output", figure_path, "--overwrite")[0] == 0
    assert Image.open(figure_path).format == "PNG"

import json
import re

from helpers import create_small_model
from oracle import NAMES, write_scenes

from lfzoo.data import open_dataset
from lfzoo.training import evaluate


def test_only_seed_directories_and_equal_names_share_a_row(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = write_scenes(tmp_path / "data")
    centre_views = [(lf[1:2, 1:2], labels) for lf, labels in open_dataset(root, "val")]
    expected = []
    for seed in range(2):
        model = create_small_model("lf_prism_vits", class_names=NAMES).eval()
        model.save_pretrained(tmp_path / f"lr=2/seed{seed}/best")
        (tmp_path / f"lr=2/seed{seed}/run.json").write_text(json.dumps({"seed": seed}))
        expected.append([evaluate(model, source)["miou"] for source in (root, centre_views)])
    (tmp_path / "lr=2/seeds.json").write_text(json.dumps({"runs": ["seed0", "seed1"]}))

    sources = ["lr=2/seed0", "Ours=lr=2/seed0", "lr=2", "lr=2/seed1", "Ours=lr=2/seed1"]
    arguments = [word for source in sources for word in ("--model", source)]
    status, output = run_cli(
        "compare", *arguments, "--data", root, "--output", "out", "--device", "cpu"
    )
    assert status == 0 and re.search(r"\| Ours +\| +2 \|", output)
    rows = json.loads((tmp_path / "out/scores.json").read_text())["rows"]
    actual = {
        name: [[scores["miou"], scores["centre_miou"]] for scores in seeds]
        for name, seeds in rows.items()
    }
    assert list(actual.items()) == [
        ("lr=2/seed0", expected[:1]),
        ("Ours", expected),
        ("lr=2", expected),
        ("lr=2/seed1", expected[1:]),
    ]


def test_option_reaches_the_model_and_overwrite_replaces_a_user_file(run_cli, tmp_path):
    create_small_model("pspnet_res101", class_names=NAMES).save_pretrained(tmp_path / "model")
    command = ["compare", "--model", tmp_path / "model", "--data", write_scenes(tmp_path / "data")]
    command += ["--output", tmp_path, "--pictures", 0]
    assert "widht" in run_cli(*command, "--option", "widht=8")[0]
    (tmp_path / "table.md").write_text("user")
    assert "--overwrite" in run_cli(*command)[0]
    assert run_cli(*command, "--overwrite")[0] == 0
    assert "mIoU" in (tmp_path / "table.md").read_text("utf-8")

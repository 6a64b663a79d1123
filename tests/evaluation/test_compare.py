import csv
import statistics

import numpy as np
import pytest
import torch
from helpers import create_small_model
from oracle import NAMES, Oracle, write_scenes
from PIL import Image

from lfzoo.classes import create_palette
from lfzoo.data import Sample, as_scenes, open_dataset
from lfzoo.evaluation.compare import compare, count_flops
from lfzoo.evaluation.selection import compute_scene_digests
from lfzoo.ops import Views
from lfzoo.training import evaluate


def read_csv_rows(directory):
    with (directory / "table.csv").open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def test_seeds_give_mean_and_std_in_every_format(tmp_path):
    seeds = [Oracle(NAMES), Oracle(NAMES, {"car": "road"})]
    compare(
        {"two": seeds, "one": Oracle(NAMES[::-1])},
        write_scenes(tmp_path / "data"),
        tmp_path,
        pictures=0,
    )
    two, one = read_csv_rows(tmp_path)
    assert (two["Seeds"], float(two["mIoU"]), float(two["IoU road"])) == ("2", 75, 75)
    assert float(two["mIoU std"]) == pytest.approx(statistics.stdev([100, 50]))
    assert (one["mIoU"], one["mIoU std"], one["Centre view mIoU"]) == ("100.0", "", "")
    assert float(one["Parameters (M)"]) == 9e-6 and float(one["Time (s)"]) > 0
    assert float(one["GFLOPs"]) == 2 * 9 * 32 * 32 / 1e9
    assert "75.0 ± 35.4" in (tmp_path / "table.md").read_text(encoding="utf-8")
    assert r"two & 2 & 75.0 $\pm$ 35.4 &" in (tmp_path / "table.tex").read_text()


def test_figure_shows_the_view_the_ground_truth_and_each_model(tmp_path):
    models = [Oracle(NAMES[::-1]), Oracle(NAMES, {"car": "road"})]
    compare(models, write_scenes(tmp_path / "data"), tmp_path, pictures=1)
    figure = Image.open(tmp_path / "figure.png").convert("RGB")
    road, _, car = create_palette(NAMES)
    pixels = [figure.getpixel((int((column + 0.8) * figure.width / 4), 420)) for column in range(4)]
    assert pixels[0][0] == 200 and pixels[1:] == [car, car, road]


def test_gain_is_the_difference_from_the_centre_view_only(tmp_path):
    data = write_scenes(tmp_path, blind_centre=True)
    (scores,) = compare({"m": Oracle(NAMES, view=(0, 1))}, data, orientation="keep")["rows"]["m"]
    assert (scores["miou"], scores["centre_miou"]) == (100, pytest.approx(50 / 3))
    assert scores["gain"] == pytest.approx(250 / 3)


def test_names_are_escaped(tmp_path):
    name, classes = "=1+1 | <b>*a_b* & 5% \\x\n[y]", ["@road", "sky|$", "_car_#"]
    model = Oracle(NAMES)
    model.name_classes(classes)
    pairs = list(open_dataset(write_scenes(tmp_path / "data"), "val"))
    compare({name: model}, pairs, tmp_path)
    assert read_csv_rows(tmp_path)[0]["Model"] == "'" + name.replace("\n", " ")
    markdown = (tmp_path / "table.md").read_text(encoding="utf-8")
    assert r"| =1+1 \| \<b\>\*a_b\* \& 5% \\x \[y\] |" in markdown and r"\_car\_#" in markdown
    latex = (tmp_path / "table.tex").read_text()
    assert r"{*}a\_b{*} \& 5\% \textbackslash{}x {[}y{]} &" in latex
    assert r"@road & sky\textbar{}\$ & \_car\_\#" in latex


def test_means_are_over_the_labelled_classes_for_every_model(tmp_path):
    names = [*NAMES, "kite"]
    root = write_scenes(tmp_path / "data", names)
    models = {"kite": Oracle(names, {"car": "kite"}), "road": Oracle(names, {"car": "road"})}
    rows = compare(models, root, tmp_path, pictures=0)["rows"]
    assert [seeds[0]["miou"] for seeds in rows.values()] == pytest.approx([200 / 3, 50])
    assert rows["kite"][0]["edge_miou"] == pytest.approx(200 / 3)
    assert "Not in the labels or the means: kite." in (tmp_path / "table.md").read_text("utf-8")


def test_unnamed_labels_are_rejected_if_the_models_order_their_classes_differently(tmp_path):
    pairs = list(open_dataset(write_scenes(tmp_path), "val"))
    models = [Oracle(NAMES[::-1]), Oracle(NAMES)]
    with pytest.raises(ValueError, match="no class_names"):
        compare(models, pairs)
    rows = compare(models, as_scenes(pairs, NAMES))["rows"]
    assert {name: seeds[0]["miou"] for name, seeds in rows.items()} == {
        "Oracle": 100,
        "Oracle (2)": 100,
    }


def test_tables_state_the_coverage_and_which_checkpoints_the_split_selected(tmp_path):
    root = write_scenes(tmp_path / "data")
    np.save(root / "val/s1/label.npy", np.where(np.eye(32), 1, 255))
    models = {name: Oracle(NAMES) for name in ("best", "last", "tag")}
    models["best"].selection_scenes = compute_scene_digests(open_dataset(root, "val"))
    models["last"].selection_scenes = ()
    compare(models, root, tmp_path, pictures=0)
    rows = read_csv_rows(tmp_path)
    assert [row["Split selected checkpoint"] for row in rows] == ["yes", "no", "unknown"]
    assert float(rows[0]["Pixel coverage"]) == 33 / 64
    for name in ("table.md", "table.tex"):
        text = (tmp_path / name).read_text("utf-8")
        assert "over 51.6" in text and "these scenes selected the checkpoint: best." in text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_model_that_needs_its_grid_also_gets_both_scores(device, urbanlf):
    model = create_small_model("lf_ienet1_res50").to(device)
    data = open_dataset(urbanlf, "val").subset([0])
    ((scores,),) = compare([model], data, stacks=1)["rows"].values()
    expected = evaluate(model, data, stacks=1)
    assert (scores["acc"], scores["macc"]) == (expected["acc"], expected["macc"])
    assert scores["centre_miou"] is not None and scores["flops"] > 0


def test_attention_is_counted_on_a_cpu():
    class AttentionOracle(Oracle):
        def compute(self, views, disparity, request):
            torch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 1, 1, 10, 8))
            return super().compute(views, disparity, request)

    sample = Sample(Views(torch.zeros(1, 1, 3, 4, 4).byte(), [(0, 0)]), None)
    assert count_flops(AttentionOracle(NAMES), sample, {}) == 2 * (9 * 16 + 2 * 10 * 10 * 8)


def test_different_classes_duplicate_seeds_and_user_files_are_rejected(tmp_path):
    data, model = write_scenes(tmp_path / "data"), Oracle(NAMES)
    with pytest.raises(ValueError, match="predicts car, so their scores cannot be compared"):
        compare([model, Oracle(NAMES[:2])], data)
    assert compare([model, Oracle(NAMES[:2])], data, class_map={"car": None})["rows"]
    with pytest.raises(ValueError, match="one model twice"):
        compare({"m": [model, model]}, data)
    (tmp_path / "table.tex").write_text("user")
    with pytest.raises(FileExistsError, match="nothing was replaced"):
        compare([model], data, tmp_path)
    compare([model], data, tmp_path, pictures=0, overwrite=True)
    assert "toprule" in (tmp_path / "table.tex").read_text()

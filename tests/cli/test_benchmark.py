import json

import pytest

OPTIONS = ("--model", "lf_prism_vits", "--json")


def test_reports_time_relative_to_the_baseline(run_cli):
    status, output = run_cli("benchmark", "--task", "predict", "--size", "64x48", *OPTIONS)
    baseline, row = json.loads(output)
    assert status == 0 and (row["model"], row["size"]) == ("lf_prism_vits", "64x48")
    assert row["baselines"] == pytest.approx(row["seconds"] / baseline["seconds"])
    assert row["gigabytes"] > 0


def test_lf_prism_stays_within_its_operator_budget(run_cli):
    (row,) = json.loads(
        run_cli("benchmark", "--task", "operators", "--size", "640x480", *OPTIONS)[1]
    )
    assert 300 < row["operators"] <= 1000
    assert row["synchronisations"] == 1

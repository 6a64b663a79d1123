import runpy
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from lfzoo.core import registry

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.parametrize("example_name", ["finetune", "lightning_module", "new_module"])
def test_example_learns_camouflage(example_name, camouflage, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [example_name, "20", str(camouflage)])
    monkeypatch.setattr(registry, "_FACTORIES", dict(registry._FACTORIES))
    runpy.run_path(str(EXAMPLES / f"{example_name}.py"), run_name="__main__")
    # Predicting the object in the middle scores about 55.
    assert float(capsys.readouterr().out.split()[-1]) > 65
    if example_name == "new_module":
        assert load_file("runs/adapted/best/model.safetensors")["adapter.2.weight"].any()

"""The docs: snippets, the notebook, links, the API reference and generated tables."""

import importlib
import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import nbformat
import pytest
import typer
from helpers import run_python

import lfzoo
from lfzoo.cli import app
from lfzoo.core import recipes, registry
from lfzoo.weights import checkpoints, tags

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "MODEL_CARD.md", *sorted((ROOT / "docs").rglob("*.md"))]
SNIPPET_PATTERN = re.compile(
    r"(?:<!-- (?:(not run): .*?|file: (\S+)) -->\n)?```(python|bash)\n((?s:.*?))```",
)
NOTEBOOK = runpy.run_path(str(ROOT / "docs" / "run_notebook.py"))


class Snippet(NamedTuple):
    skip_marker: str
    file_name: str
    language: str
    source: str


def read_snippets(page):
    return [Snippet(*groups) for groups in SNIPPET_PATTERN.findall(page.read_text("utf-8"))]


def split_commands(script):
    lines = re.split(r"\n|&&", script.replace("\\\n", " "))
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def is_executable(snippet):
    if snippet.skip_marker or snippet.file_name:
        return False
    return snippet.language == "python" or any(
        words[0] == "lfzoo" for words in split_commands(snippet.source)
    )


SNIPPETS = {
    f"{page.name}-{index}": snippet
    for page in PAGES
    for index, snippet in enumerate(read_snippets(page))
}
EXECUTABLE_PAGES = [page for page in PAGES if any(map(is_executable, read_snippets(page)))]


@pytest.fixture
def restore_registries(monkeypatch):
    registries = (registry._FACTORIES, tags.TAGS, checkpoints.FORMATS, recipes.RECIPES)
    snapshots = [dict(entries) for entries in registries]
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_models", None)
    for entries, snapshot in zip(registries, snapshots, strict=True):
        entries.clear()
        entries.update(snapshot)


@pytest.mark.parametrize("snippet_id", SNIPPETS)
def test_snippet_parses(snippet_id):
    """Also checks the snippets that need an account, a GPU or UrbanLF, which cannot run."""
    snippet = SNIPPETS[snippet_id]
    if snippet.language == "python":
        compile(snippet.source, snippet_id, "exec")
        return
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for words in split_commands(snippet.source):
        assert words[0] in {"lfzoo", "torchrun", "pip", "python", "sudo"}
        if "lfzoo" in words:
            command, *arguments = words[words.index("lfzoo") + 1 :]
            typer.main.get_command(app).commands[command].make_context(command, arguments)
        for extra_names in re.findall(r"\.\[([\w,]+)\]", " ".join(words)):
            assert set(extra_names.split(",")) <= project["optional-dependencies"].keys()


@pytest.mark.parametrize("page", EXECUTABLE_PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("restore_registries")
def test_snippets_run(page, urbanlf, camouflage, run_cli, tmp_path, monkeypatch):
    """A page's snippets share their variables and files, so they run in order."""
    monkeypatch.chdir(tmp_path)
    if not page.name.startswith("guide_"):  # a guide creates its own input
        shutil.copytree(urbanlf / "val" / "Image10", "scene")
        shutil.copytree(urbanlf, "UrbanLF_Syn")
        shutil.copytree(camouflage, "my_scenes")
    namespace = {}
    for snippet in read_snippets(page):
        if snippet.file_name:
            Path(snippet.file_name).write_text(snippet.source, "utf-8")
        elif is_executable(snippet) and snippet.language == "python":
            exec(compile(snippet.source, page.name, "exec"), namespace)
        elif is_executable(snippet):
            for program, *arguments in split_commands(snippet.source):
                if program == "lfzoo":
                    assert run_cli(*arguments)[0] == 0, arguments


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    """The strict build of the site also checks each link's anchor."""
    text = page.read_text("utf-8")
    linked = [page.parent / target for target in re.findall(r"\]\((?!http)([^)#]+)", text)]
    named = [
        ROOT / path for path in re.findall(r"\b(?:lfzoo|tests|docs|examples)/[\w/]+\.py", text)
    ]
    assert not [path for path in linked + named if not path.exists()]


def test_reference_lists_every_public_name():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    covered = [
        getattr(importlib.import_module(module), name)
        for module, _, name in (path.rpartition(".") for path in listed)
    ]
    missing = [
        name
        for package in (lfzoo, lfzoo.data, lfzoo.ops, lfzoo.training)
        for name in package.__all__
        if hasattr(getattr(package, name), "__code__") or type(getattr(package, name)) is type
        if getattr(package, name) not in covered
    ]
    assert not missing


def test_changelog_begins_with_this_version():
    versions = re.findall(r"^## (\S+)", (ROOT / "docs" / "changelog.md").read_text("utf-8"), re.M)
    assert versions[0] == lfzoo.__version__


def test_generated_tables_are_current(restore_registries):
    runpy.run_path(str(ROOT / "docs" / "update_tables.py"))["main"](check=True, keep_flops=True)


def test_camouflage_example_writes_a_dataset(tmp_path):
    assert run_python(ROOT / "examples" / "camouflage.py", tmp_path).returncode == 0
    assert len(list(tmp_path.glob("*/*/label.png"))) > 20


def list_image_outputs(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return [output for output in outputs if {"image/png", "image/jpeg"} & {*output.get("data", {})}]


def test_notebook_runs_and_learns(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = NOTEBOOK["execute_notebook"](tmp_path)
    scores = re.search(r"mIoU: ([\d.]+) before, ([\d.]+) after", nbformat.writes(notebook))
    assert float(scores[2]) > max(70, float(scores[1]) + 10)
    assert len(list_image_outputs(notebook)) == 4
    assert lfzoo.create_model(tmp_path / "my_model").class_names == ("ground", "sky", "obstacle")


def test_notebook_stores_its_outputs_and_no_path():
    notebook = nbformat.read(NOTEBOOK["NOTEBOOK"], as_version=4)
    assert len(list_image_outputs(notebook)) == 4
    for output in list_image_outputs(notebook):
        del output.data["image/jpeg"]
    assert not re.findall(r"/(?:tmp|home|root|usr|Users)/\S+", nbformat.writes(notebook))

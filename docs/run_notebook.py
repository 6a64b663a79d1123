"""Run examples/colab.ipynb, and store its outputs in it: python docs/run_notebook.py"""

import base64
import io
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from PIL import Image

NOTEBOOK = Path(__file__).resolve().parents[1] / "examples" / "colab.ipynb"
SKIPPED_TAGS = {"needs-upload", "needs-authors-files"}


def execute_notebook(directory: str | Path) -> NotebookNode:
    """Return the notebook after a run in `directory`, skipping cells that need a user's files."""
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = [cell for cell in notebook.cells if not SKIPPED_TAGS & {*cell.metadata.get("tags", [])}]
    # The two notebooks share their cells, so the first gets the outputs.
    subset = NotebookNode({**notebook, "cells": cells, "metadata": notebook.metadata.copy()})
    resources = {"metadata": {"path": str(directory)}}
    NotebookClient(subset, timeout=600, record_timing=False, resources=resources).execute()
    return notebook


def compress_outputs(cell: NotebookNode) -> None:
    """Convert each image to JPEG, and drop progress bars and warnings."""
    cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    for output in cell.outputs:
        if png := output.get("data", {}).pop("image/png", None):
            jpeg = io.BytesIO()
            image = Image.open(io.BytesIO(base64.b64decode(png)))
            image.convert("RGB").save(jpeg, "JPEG", quality=85)
            output.data["image/jpeg"] = base64.b64encode(jpeg.getvalue()).decode()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        result = execute_notebook(directory)
    for code in (cell for cell in result.cells if cell.cell_type == "code"):
        compress_outputs(code)
    nbformat.write(result, NOTEBOOK)

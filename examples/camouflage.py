"""Write scenes in which only parallax shows the object: python camouflage.py DIRECTORY"""

import sys
from pathlib import Path

from lfzoo.data import render_camouflage


def write_scenes(root: Path, grid: tuple[int, int] = (9, 9)) -> Path:
    if (root / "classes.txt").exists():
        sys.exit(f"{root} already contains a dataset; choose a new directory")
    for seed in range(40):
        split = "train" if seed < 32 else "val"
        render_camouflage(seed, size=(64, 64), grid=grid).save(root / split / f"scene{seed}")
    (root / "classes.txt").write_text("wall\nobject\n")
    return root


def find_or_render_dataset(arguments: list[str]) -> Path:
    """Return the directory in `arguments`, or else one of simulated scenes."""
    if arguments:
        return Path(arguments[0]).expanduser()
    root = Path("simulated_scenes")
    return root if root.exists() else write_scenes(root, grid=(5, 5))


if __name__ == "__main__":
    write_scenes(Path(sys.argv[1]).expanduser())

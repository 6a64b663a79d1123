"""Datasets, geometry-preserving transforms, and simulated scenes."""

from lfzoo.data.base import Scenes, as_scenes
from lfzoo.data.datasets import SceneFolder, UrbanLF, open_dataset
from lfzoo.data.transforms import Augmentation, Sample
from lfzoo.synthetic.planar.presets import SimulatedScene, render_camouflage, render_street

__all__ = [
    "Augmentation",
    "Sample",
    "SceneFolder",
    "Scenes",
    "SimulatedScene",
    "UrbanLF",
    "as_scenes",
    "open_dataset",
    "render_camouflage",
    "render_street",
]

"""The 3D models of Debian's `sweethome3d-furniture`: categories, authors and loading."""

import functools
import io
import os
import posixpath
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from lfzoo import classes as c
from lfzoo.errors import LFZooFileNotFoundError, require_extra
from lfzoo.synthetic.raytraced.geometry import Material, Mesh, Texture, normalise_vectors

CATALOGUES = ("BlendSwap-CC-0", "BlendSwap-CC-BY", "KatorLegaz", "Reallusion", "Scopia")
# Other catalogues use these names for other objects.
_PREFERRED_CATALOGUES = {"scooter": "KatorLegaz", "bench": "BlendSwap-CC-0"}


@dataclass(frozen=True)
class ModelCategory:
    """Interchangeable models. Those in `test` appear in no other split."""

    label: int
    training: str
    test: str = ""

    def list_names(self, split: str) -> list[str]:
        """Return the models of `split`. The test split has its own, if the category has any."""
        return ((split == "test" and self.test) or self.training).split()


MODEL_CATEGORIES = {
    "car": ModelCategory(
        c.VEHICLE,
        "concept-sedan-01v2 concept-sedan-02 VW-new-beetle seat_leon peugeot-308 suv chevrolet",
        "fordFocus renault-scenic smart-car van",
    ),
    "lorry": ModelCategory(c.VEHICLE, "truck bus cityBus dafTruck"),
    "bicycle": ModelCategory(c.BIKE, "bicycle", "bike"),
    "motorbike": ModelCategory(c.BIKE, "scooter yamaha-yzr-r6", "scooter2"),
    "standing": ModelCategory(
        c.PERSON,
        "female01 female03 male01 male03 holdingMale01 holdingFemale01 holdingFemale02 "
        "boyStanding mannequinMale mannequinBrunette male-01-suit female-01-casual-clothing",
        "female02 male02 holdingFemale03 girlStanding",
    ),
    "seated": ModelCategory(
        c.PERSON, "sitMale01 sitFemale03 boySitting girlSittingTable", "sitMale02"
    ),
    "railing": ModelCategory(
        c.FENCE,
        "pedestrianRailing1 iron-railing-1 iron-railing-3 fence",
        "pedestrianRailing2 iron-railing-2",
    ),
    "lamp": ModelCategory(c.POLE, "farola1", "classic-lamppost park-light"),
    "tree": ModelCategory(
        c.VEGETATION,
        "ficusTree copperBeech sycamoreMaple pine cypress palm bamboo sabalPalmeto",
        "poplar acacia",
    ),
    "bush": ModelCategory(c.VEGETATION, "bush high-hedge hedgeTextured", "hedge"),
    "bench": ModelCategory(c.OTHERS, "concrete-bench wood_bank littlebank bench", "painted-bench"),
    "clutter": ModelCategory(
        c.OTHERS,
        "residential-trashcan cone barrel crate pallet stroller cafe-chair cafe-table umbrella "
        "cone box dustbin wheelbarrow plasticChair step-ladder-metal cardboard-box letters_box",
        "park-trashcan fire-hydrant",
    ),
}


def get_furniture_directory() -> Path:
    """Return the directory of the `.sh3f` files: `LFZOO_FURNITURE`, or Debian's."""
    return Path(os.environ.get("LFZOO_FURNITURE", "/usr/share/sweethome3d/furniture")).expanduser()


@dataclass(frozen=True)
class CatalogueEntry:
    """A model's metadata."""

    archive: Path
    member: str
    creator: str
    size: tuple[float, ...]
    """Width, height and depth in metres, after `rotation`."""
    rotation: tuple[float, ...]


@functools.cache
def read_catalogue(directory: Path) -> dict[str, CatalogueEntry]:
    """Return every model in `directory`, by its file name."""
    entries = {}
    for stem in CATALOGUES:
        archive = directory / f"{stem}.sh3f"
        if not zipfile.is_zipfile(archive):
            raise LFZooFileNotFoundError(
                f"3D streets need {archive}, which is missing or damaged; run "
                "`apt install sweethome3d-furniture`, or set LFZOO_FURNITURE to a directory "
                "with that package's .sh3f files"
            )
        with zipfile.ZipFile(archive) as files:
            lines = files.read("PluginFurnitureCatalog.properties").decode("latin1").splitlines()
        properties = dict(line.split("=", 1) for line in lines if "=" in line)
        for key_suffix in (
            key.removeprefix("model") for key in properties if key.startswith("model#")
        ):
            member = properties["model" + key_suffix].lstrip("/")
            name = Path(member).stem
            if _PREFERRED_CATALOGUES.get(name, stem) == stem:
                size = (
                    float(properties[side + key_suffix]) / 100
                    for side in ("width", "height", "depth")
                )
                rotation = map(
                    float, properties.get("modelRotation" + key_suffix, "1 0 0 0 1 0 0 0 1").split()
                )
                entries[name] = CatalogueEntry(
                    archive,
                    member,
                    properties["creator" + key_suffix],
                    tuple(size),
                    tuple(rotation),
                )
    return entries


def list_authors() -> dict[str, set[str]]:
    """Return, for each catalogue, the authors of the models that streets use."""
    entries = read_catalogue(get_furniture_directory())
    names = [
        name
        for category in MODEL_CATEGORIES.values()
        for name in f"{category.training} {category.test}".split()
    ]
    used = [entries[name] for name in names]
    return {stem: {e.creator for e in used if e.archive.stem == stem} for stem in CATALOGUES}


def load_model(name: str, label: int) -> Mesh:
    """Return a model at its real size, with its base at the origin."""
    return _load_mesh(read_catalogue(get_furniture_directory())[name], label)


@functools.cache
def _load_mesh(entry: CatalogueEntry, label: int) -> Mesh:
    with require_extra("rebuild"):
        import tinyobjloader
    reader = tinyobjloader.ObjReader()  # it clips ears, so concave faces keep their gaps
    with zipfile.ZipFile(entry.archive) as files:
        source = files.read(entry.member).decode("latin1")
        directory = posixpath.dirname(entry.member)
        library = source.partition("mtllib ")[2].partition("\n")[0].strip()
        reader.ParseFromString(source, files.read(f"{directory}/{library}").decode("latin1"))
        definition = reader.GetMaterials()
        textures = {
            file: Texture(Image.open(io.BytesIO(files.read(f"{directory}/{file}"))))
            for file in {material.diffuse_texname for material in definition} - {""}
        }
    values = reader.GetAttrib()
    faces = [shape.mesh for shape in reader.GetShapes()]

    def gather_corner_values(
        flat_values: list[float], width: int, index_method_name: str
    ) -> np.ndarray:
        # A corner without the value has index -1, and gets the zeros at the end.
        table = np.array([*flat_values, *[0] * width]).reshape(-1, width)
        return table[[i for face in faces for i in getattr(face, index_method_name)()]].reshape(
            -1, 3, width
        )

    # OBJ files are right-handed and our world is not.
    rotation = np.reshape(entry.rotation, (3, 3)).T * [-1, 1, 1]
    corners = gather_corner_values(values.vertices, 3, "vertex_indices") @ rotation
    low = corners.min((0, 1))
    high = corners.max((0, 1))
    stretch = entry.size / (high - low)
    corners = (corners - low - (high - low) * [0.5, 0, 0.5]) * stretch
    normals = normalise_vectors(
        gather_corner_values(values.normals, 3, "normal_indices") @ rotation / stretch
    )
    uv = gather_corner_values(values.texcoords, 2, "texcoord_indices")
    owners = np.array([index for face in faces for index in face.material_ids])

    shade = np.ones(len(corners))
    if label == c.VEGETATION:  # little light reaches the inside of a crown
        outward = (corners[:, 0] / entry.size - [0, 0.4, 0]) * [2, 1.7, 2]
        shade = (0.6 + 0.5 * np.linalg.norm(outward, axis=1)).clip(max=1.05)
    mesh = Mesh()
    for index in np.unique(owners):
        selection = owners == index
        material = Material(label, (128, 128, 128), name="unnamed")
        if index >= 0:
            result = definition[index]
            texture = textures.get(result.diffuse_texname)
            colour = (255, 255, 255) if texture else tuple(255 * v**0.75 for v in result.diffuse)
            gloss = 0.03 * (label in (c.VEHICLE, c.BIKE) and max(colour) > 60)
            if result.dissolve < 0.9 and not texture and label == c.VEHICLE:
                # Windows are solid and dark, so that a car is one surface at one depth.
                colour = tuple(0.25 * value for value in colour)
                gloss = 0.1
            material = Material(label, colour, texture, gloss=gloss, dirt=0.02, name=result.name)
        mesh.add_triangles(
            corners[selection], material, uv[selection], normals[selection], shade[selection]
        )
    return mesh

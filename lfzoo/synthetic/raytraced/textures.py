"""The materials of a 3D street: procedural, or cropped from photographs."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.v2.functional import adjust_saturation, to_pil_image

from lfzoo import classes as c
from lfzoo.synthetic.planar.materials import Colour, Sketch, TextureFactory
from lfzoo.synthetic.raytraced.geometry import Array, Material, Texture

_TEXTURE_SIZE = 256
_STONE = ([170, 165, 155], [140] * 3, [190, 180, 160], [120, 120, 125], [160, 120, 105])
_PLASTER = ([205, 190, 165], [175] * 3, [225, 218, 205], [150, 150, 155], [195, 160, 135],
            [210, 195, 140], [160, 175, 185], [110, 105, 100], [230] * 3)  # fmt: skip
_BRICK = ([150, 85, 65], [120, 70, 60], [175, 130, 95], [125] * 3, [190, 170, 140])
_GREEN = ([75, 115, 45], [95, 130, 50], [55, 95, 50], [115, 140, 55], [80, 110, 70])
_LETTERS = list("ABCDEFGHIKLMNOPRSTUVAEIO")


def sample_tiling_noise(rng: np.random.Generator, size: int, slope: float) -> Array:
    """Return seamless noise `[size, size]` of unit variance. A larger `slope` is smoother."""
    frequency = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size)).clip(min=3 / size)
    noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(size, size))) / frequency**slope)
    return (noise - noise.mean()) / noise.std()


def _create_texture(pixels: Array) -> Texture:
    return Texture(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))


class TextureSource(Protocol):
    """Supplies photographs for textures and posters."""

    @property
    def checksum(self) -> int:
        """Identifies the photographs."""

    def sample_patch(self, label: int, rng: np.random.Generator) -> Tensor | None:
        """Return a square uint8 `[3, h, h]` that shows only the class `label`, or None."""

    def sample_image(self, rng: np.random.Generator) -> Tensor:
        """Return a photograph, uint8 `[3, H, W]`."""


class MaterialFactory(TextureFactory):
    """Samples the materials of one street from one random generator."""

    def __init__(
        self, rng: np.random.Generator, texture_source: TextureSource | None = None
    ) -> None:
        super().__init__(rng)
        self.texture_source = texture_source
        self._variants: dict[Hashable, list[Any]] = {}
        self._noises = [sample_tiling_noise(rng, _TEXTURE_SIZE, slope) for slope in (0.3, 0.7, 1.1)]

    def sample_variant[Made](
        self, max_count: int, create_item: Callable[..., Made], *arguments: Hashable
    ) -> Made:
        """Call `create_item(*arguments)` up to `max_count` times, then reuse those results."""
        variants = self._variants.setdefault((create_item, arguments), [])
        if len(variants) < max_count:
            variants.append(create_item(*arguments))
            return variants[-1]
        return variants[self.rng.integers(len(variants))]

    def sample_colour(self, *base_colours: ArrayLike) -> Colour:
        """Return one of `base_colours` with jitter. A grey stays nearly grey."""
        colour = np.array(super().sample_colour(*base_colours))
        colour = colour.mean() + (colour - colour.mean()) * (0.45 if np.ptp(colour) < 28 else 1)
        return tuple(colour.astype(int).tolist())

    def _sample_grain(self, noise_strength: float) -> Array:
        noise = self._noises[self.rng.integers(len(self._noises))]
        return 1 + noise_strength * np.roll(noise, self.rng.integers(_TEXTURE_SIZE), 0)

    def _sample_wear(self) -> float:
        """Return a noise strength. A quarter of the surfaces are nearly textureless."""
        return self.rng.uniform(0, 0.15) if self.rng.random() < 0.25 else self.rng.uniform(0.4, 1.3)

    def from_photo(self, label: int, repeat_length: float, probability: float) -> Material | None:
        """With `probability`, return a mirrored, repeating patch of a photo of class `label`."""
        if self.texture_source is None or self.rng.random() >= probability:
            return None
        patch = self.texture_source.sample_patch(label, self.rng)
        if patch is None:
            return None
        if label in (c.ROAD, c.SIDEWALK):  # without the colour of the photo's light
            patch = adjust_saturation(patch, 0.3)
        pixels = patch.permute(1, 2, 0).numpy()
        tile = np.pad(pixels, [(0, len(pixels)), (0, len(pixels)), (0, 0)], "symmetric")
        brighten = 125 / np.clip(pixels.mean(), 60, 160)  # the photo's own shade is lit again
        return Material(label, (255 * brighten,) * 3, _create_texture(tile), 2 * repeat_length)

    def create_paint(self, label: int, *base_colours: list[int]) -> Material:
        """Return smooth paint, by default in a colour of street furniture."""
        colour = self.sample_colour(*base_colours) if base_colours else self.sample_metal_colour()
        return Material(
            label, colour, gloss=self.rng.uniform(0, 0.05), dirt=0.05 * self._sample_wear()
        )

    def create_rough(
        self, label: int, *base_colours: list[int], grain_strength: float = 0.05
    ) -> Material:
        """Return plaster, concrete, asphalt or earth."""
        wear = self._sample_wear()
        repeat_length = self.rng.uniform(1.5, 5)
        pixels = 200 * self._sample_grain(grain_strength * wear)
        if wear > 0.9 and self.rng.random() < 0.6:  # cracks
            ridges, crack_mask = (
                sample_tiling_noise(self.rng, _TEXTURE_SIZE, slope) for slope in (2, 2.5)
            )
            pixels *= 1 - self.rng.uniform(0.15, 0.4) * ((abs(ridges) < 0.04) & (crack_mask > 0.4))
        texture = _create_texture(pixels)
        colour = np.multiply(self.sample_colour(*(base_colours or _PLASTER)), 255 / 200).tolist()
        return Material(label, colour, texture, repeat_length, dirt=0.05 * wear)

    def create_tiles(self, label: int, height: float, *base_colours: list[int]) -> Material:
        """Return bricks, slabs or panels about `height` metres high, with joints."""
        rng = self.rng
        wear = self._sample_wear()
        rows = 16 if height < 0.25 else 8
        columns = rows // int(rng.choice([1, 2, 2, 4]))
        x = np.arange(_TEXTURE_SIZE) / _TEXTURE_SIZE
        y = x[:, None] * rows
        x = (x * columns + 0.5 * rng.integers(2) * (y.astype(int) % 2)) % columns
        tiles = np.tile(np.array(self.sample_colour(*base_colours), float), (rows, columns, 1))
        if label == c.SIDEWALK and rng.random() < 0.35:  # a pattern in a second stone
            row, column = np.ogrid[:rows, :columns]
            second = (row * rng.integers(2) + column) % rng.choice([2, 4, 8]) == 0
            tiles[second] = self.sample_colour(*base_colours)
        tiles *= rng.normal(1, 0.02 + 0.05 * wear, (rows, columns, 1))
        joint = (y % 1 < rows * 1.5 / _TEXTURE_SIZE) | (x % 1 < columns * 1.5 / _TEXTURE_SIZE)
        light = np.where(joint, rng.choice([0.55, 0.7, 0.8, 1.2]), 1) * self._sample_grain(
            0.04 * wear
        )
        pixels = tiles[y.astype(int), x.astype(int)] * light[..., None]
        return Material(
            label, texture=_create_texture(pixels), repeat_length=rows * height, dirt=0.05 * wear
        )

    def create_asphalt(self) -> Material:
        greys = ([80] * 3, [105] * 3, [130, 128, 125], [95, 98, 105], [150, 148, 142])
        if self.rng.random() < 0.1:  # slabs of concrete, or setts
            return self.create_tiles(c.ROAD, self.rng.choice([0.14, 2.5]), *greys)
        return self.from_photo(c.ROAD, 3, 0.2) or self.create_rough(
            c.ROAD, *greys, grain_strength=0.09
        )

    def create_paving(self, label: int = c.SIDEWALK) -> Material:
        if self.rng.random() < 0.2:
            return self.from_photo(label, 2, 0.3) or self.create_rough(label, *_STONE, [105] * 3)
        return self.create_tiles(label, 0.09 * 8 ** self.rng.random(), *_STONE)

    def create_earth(self, label: int) -> Material:
        """Return soil, gravel or a grating."""
        colours = ([80, 65, 50], [120, 105, 85], [65] * 3, [150, 135, 110])
        if self.rng.random() < 0.3:
            return self.create_tiles(label, 0.07, *colours, [60, 95, 70])
        return self.create_rough(label, *colours, grain_strength=0.2)

    def create_facade(self, is_distant: bool) -> Material | None:
        """Return a photo of a house, or None. Near houses rarely get one, as it is too coarse."""
        return self.from_photo(c.BUILDING, self.rng.uniform(6, 12), 0.35 if is_distant else 0.08)

    def create_grass(self) -> Material:
        photo = self.from_photo(c.VEGETATION, 1.5, 0.4)
        return photo or self.create_rough(c.VEGETATION, *_GREEN, grain_strength=0.22)

    def create_leaves(self) -> Material:
        autumn = ([170, 140, 50], [150, 85, 45]) if self.rng.random() < 0.1 else ()
        return Material(c.VEGETATION, self.sample_colour(*(autumn or _GREEN)), dirt=0.1)

    def create_masonry(self, label: int) -> Material:
        """Return the face of a wall."""
        style = self.rng.random()
        if style < 0.3:
            return self.create_tiles(label, self.rng.uniform(0.07, 0.2), *_BRICK)
        if style < 0.55:
            return self.create_tiles(label, self.rng.uniform(0.3, 1.2), *_PLASTER)
        return self.create_rough(label) if style < 0.85 else self.create_ribbed(label)

    def create_ribbed(self, label: int) -> Material:
        """Return corrugated metal or vertical boards."""
        wave = np.sin(np.arange(_TEXTURE_SIZE) * 2 * np.pi / 16) * self.rng.uniform(1, 4)
        ribs = 1 + wave.clip(-1, 1) * self.rng.uniform(0.04, 0.15)
        colour = self.sample_colour(
            [215] * 3, [60, 110, 190], [70, 135, 95], [160, 120, 85], [150] * 3
        )
        texture = _create_texture(220 * ribs * self._sample_grain(0.02 * self._sample_wear()))
        return Material(label, colour, texture, self.rng.uniform(1.5, 4))

    def create_window(self) -> Material:
        rng = self.rng
        sketch = Sketch(1, 1, 64)
        frame = self.sample_metal_colour()
        sketch.draw_box(
            0, 0, 1, 1, self.sample_colour([45, 58, 70], [70, 95, 120], [35] * 3, [70, 105, 105])
        )
        if rng.random() < 0.5:  # a blind or a curtain
            left, low = rng.permutation([0, rng.uniform(0.3, 0.8)])
            sketch.draw_box(left, low, 1, 1, self.sample_colour([140, 135, 125], [100] * 3))
        for x in np.linspace(0, 1, rng.integers(2, 5)):
            sketch.draw_box(x - 0.025, 0, x + 0.025, 1, frame)
        for y in (0, 1, rng.choice([0, 0.3, 0.72])):
            sketch.draw_box(0, y - 0.025, 1, y + 0.025, frame)
        return Material(c.BUILDING, texture=Texture(sketch.image), gloss=rng.uniform(0.04, 0.3))

    def _sample_word(self) -> str:
        return "".join(self.rng.choice(_LETTERS, self.rng.integers(3, 8)))

    def create_poster(self, aspect_ratio: float, label: int = c.OTHERS) -> Material:
        """Return an advertisement or a shop sign, `aspect_ratio` times as wide as high."""
        rng = self.rng
        sketch = Sketch(aspect_ratio, 1)
        sketch.draw_box(0, 0, aspect_ratio, 1, self.sample_colour())
        if self.texture_source is not None and aspect_ratio < 3 and rng.random() < 0.5:
            image = self.texture_source.sample_image(rng)
            sketch.image.paste(to_pil_image(image).resize(sketch.image.size))
        else:
            for _ in range(rng.integers(5)):
                sketch.draw_disc(
                    rng.uniform(0, aspect_ratio),
                    rng.random(),
                    rng.uniform(0.1, 0.5),
                    self.sample_colour(),
                )
        ink = self.sample_colour([245] * 3, [25] * 3, [240, 210, 60])
        lines = rng.integers(1, 4)
        for y in np.linspace(0, 1, (1 if aspect_ratio > 3 else lines) + 2)[1:-1]:
            height = 0.7 if aspect_ratio > 3 else min(0.28, aspect_ratio / 5) * rng.uniform(0.5, 1)
            sketch.draw_text(aspect_ratio / 2, y, self._sample_word(), height, ink)
        return Material(label, texture=Texture(sketch.image), gloss=0.02, dirt=0.01)

    def create_road_sign(self) -> Material:
        """Return a round, triangular or square sign."""
        return Material(
            c.SIGN, texture=Texture(to_pil_image(self.draw_figure(c.SIGN)[0])), dirt=0.02
        )

    def create_direction_sign(self, aspect_ratio: float) -> Material:
        sketch = Sketch(aspect_ratio, 1)
        white = (240, 240, 240)
        sketch.draw_box(0, 0, aspect_ratio, 1, white)
        sketch.draw_box(
            0.03, 0.03, aspect_ratio - 0.03, 0.97, self.sample_colour([25, 75, 180], [20, 115, 75])
        )
        for y in (0.3, 0.7) if aspect_ratio < 2.5 else (0.5,):
            text = f"{self._sample_word()} {self.rng.choice(list('<>^'))}"
            sketch.draw_text(aspect_ratio / 2, y, text, min(0.55, aspect_ratio / 6), white)
        return Material(c.SIGN, texture=Texture(sketch.image), dirt=0.02)

    def create_wire_mesh(self, label: int) -> Material:
        """Return a net whose gaps are transparent texels."""
        image = Image.new("RGBA", (64, 64))
        diagonal = self.rng.random() < 0.6
        for line in (
            [(0, 0, 63, 63), (0, 63, 63, 0)] if diagonal else [(0, 32, 64, 32), (32, 0, 32, 64)]
        ):
            ImageDraw.Draw(image).line(line, "white", 6)
        return Material(
            label, self.sample_metal_colour(), Texture(image), self.rng.uniform(0.08, 0.2)
        )

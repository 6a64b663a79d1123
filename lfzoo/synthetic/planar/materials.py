"""Procedural surfaces and figures, so that a scene needs no file."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from lfzoo import classes as c
from lfzoo.ops.image import resize

Colour = tuple[int, ...]
DARK: Colour = (28, 28, 30)


class Sketch:
    """A transparent canvas, with coordinates in metres from its lower left corner."""

    def __init__(self, width: float, height: float, pixels: int = 256) -> None:
        self.scale = pixels / max(width, height)
        self.image = Image.new("RGBA", (round(width * self.scale), round(height * self.scale)))
        self._draw_context = ImageDraw.Draw(self.image)

    def _to_pixels(self, flat_points: Sequence[float]) -> list[tuple[float, float]]:
        pairs = zip(flat_points[::2], flat_points[1::2], strict=True)
        return [(x * self.scale, self.image.height - y * self.scale) for x, y in pairs]

    def draw_line(self, flat_points: Sequence[float], width: float, colour: Colour) -> None:
        """Draw a polyline, shaded as a tube."""
        for fraction, brightness in ((1, 0.7), (0.65, 1), (0.2, 1.2)):
            lit = (*(min(255, int(value * brightness)) for value in colour[:3]), *colour[3:])
            if (pixels := round(width * fraction * self.scale)) or fraction == 1:
                self._draw_context.line(
                    self._to_pixels(flat_points), lit, max(1, pixels), joint="curve"
                )

    def draw_polygon(self, flat_points: Sequence[float], colour: Colour) -> None:
        self._draw_context.polygon(self._to_pixels(flat_points), colour)

    def draw_box(
        self, left: float, bottom: float, right: float, top: float, colour: Colour
    ) -> None:
        self.draw_polygon([left, bottom, right, bottom, right, top, left, top], colour)

    def draw_disc(
        self, x: float, y: float, radius: float, colour: Colour, rim_width: float = 0
    ) -> None:
        corners = self._to_pixels([x - radius, y + radius, x + radius, y - radius])
        if rim_width:
            self._draw_context.ellipse(
                corners, outline=colour, width=max(1, round(rim_width * self.scale))
            )
        else:
            self._draw_context.ellipse(corners, colour)

    def draw_text(self, x: float, y: float, text: str, height: float, colour: Colour) -> None:
        size = max(4, height * self.scale)
        self._draw_context.text(
            self._to_pixels([x, y])[0], text, colour, anchor="mm", font_size=size
        )

    def to_tensor(self) -> Tensor:
        return pil_to_tensor(self.image) / 255


class TextureFactory:
    """Samples procedural textures from one random generator."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def sample_colour(self, *base_colours: ArrayLike) -> Colour:
        """Return one of `base_colours` with jitter, or any colour if there are none."""
        rng = self.rng
        base = (
            np.asarray(base_colours[rng.integers(len(base_colours))])
            if base_colours
            else rng.uniform(20, 220, 3)
        )
        return tuple(
            (base * rng.uniform(0.85, 1.1) + rng.normal(0, 5, 3)).clip(0, 255).astype(int).tolist()
        )

    def sample_metal_colour(self) -> Colour:
        """Return a typical colour of street furniture."""
        greys = ([225] * 3, [180] * 3, [170, 175, 180], [120] * 3, [45] * 3)
        return self.sample_colour(
            *greys, *greys, [40, 90, 60], [50, 90, 160], [200, 170, 50], [130, 70, 50]
        )

    def sample_noise(self, size: Sequence[int], cell_counts: Sequence[int] = (4, 16, 64)) -> Tensor:
        """Return multi-scale noise `[1, h, w]` with a standard deviation of about 1."""
        octaves = (
            torch.from_numpy(self.rng.normal(size=(1, 1, n, n))).float() for n in cell_counts
        )
        return torch.cat([resize(octave, size) for octave in octaves]).mean(0) * 2.5

    def add_dirt(self, sketch: Sketch, noise_strength: float = 0.05) -> Tensor:
        """Return the sketch as `[4, h, w]`, with dirt and uneven light."""
        rgba = sketch.to_tensor()
        rgba[:3] *= 1 + noise_strength * self.sample_noise(rgba.shape[1:])
        return rgba.clamp_(0, 1)

    def create_uniform_texture(self, colour: Colour, noise_strength: float = 0.06) -> Tensor:
        """Return `[3, h, w]` of one colour with noise."""
        base = torch.tensor(colour)[:, None, None] / 255
        return (base * (1 + noise_strength * self.sample_noise((128, 128), (4, 24, 128)))).clamp(
            0, 1
        )

    def create_surface(self, label: int) -> Tensor:
        """Return `[3, h, w]` of a facade, road, pavement, foliage or sky."""
        if label == c.BUILDING:
            return self._draw_facade()
        if label == c.SIDEWALK:
            return self._draw_paving()
        if label == c.VEGETATION:
            return self.create_uniform_texture(
                self.sample_colour([60, 100, 40], [85, 115, 45], [45, 80, 40]), 0.35
            )
        if label == c.SKY:
            blue = (
                torch.tensor(self.sample_colour([120, 165, 230], [205, 212, 222]))[:, None, None]
                / 255
            )
            haze = torch.linspace(0, 0.7, 128)[:, None] + 0.25 * self.sample_noise(
                (128, 128), (6, 18)
            )
            return blue + (0.96 - blue) * haze.clamp(0, 1)
        return self.create_uniform_texture(
            self.sample_colour([75] * 3, [105] * 3, [130, 128, 125]), 0.08
        )

    def _draw_facade(self) -> Tensor:
        rng = self.rng
        sketch = Sketch(12, 12, 384)
        sketch.draw_box(
            0,
            0,
            12,
            12,
            self.sample_colour([200, 185, 160], [150, 85, 65], [175] * 3, [225, 215, 200]),
        )
        frame = self.sample_metal_colour()
        bay = 12 / rng.integers(4, 7)
        width = rng.uniform(0.45, 0.8)
        for floor in range(0, 12, 3):
            sketch.draw_box(0, floor + 2.85, 12, floor + 3, frame)
            for left in np.arange(bay * (1 - width) / 2, 12, bay):
                right = left + bay * width
                sill = floor + (0.9 if floor else 0.2)
                sketch.draw_box(left - 0.1, sill - 0.12, right + 0.1, floor + 2.55, frame)
                sketch.draw_box(
                    left,
                    sill,
                    right,
                    floor + 2.45,
                    self.sample_colour([45, 60, 75], [90, 115, 140]),
                )
                sketch.draw_line(
                    [(left + right) / 2, sill, (left + right) / 2, floor + 2.45], 0.07, frame
                )
        return self.add_dirt(sketch)[:3]

    def _draw_paving(self) -> Tensor:
        sketch = Sketch(3, 3)
        side = 3 / self.rng.integers(5, 14)
        stone = self.sample_colour([170, 165, 155], [160, 115, 100], [140] * 3, [190, 180, 160])
        sketch.draw_box(0, 0, 3, 3, tuple(value * 6 // 10 for value in stone))
        length = side * self.rng.integers(1, 3)
        for row, y in enumerate(np.arange(0, 3, side)):
            for x in np.arange(-side * (row % 2), 3, length):
                sketch.draw_box(
                    x + 0.025, y + 0.025, x + length, y + side, self.sample_colour(stone)
                )
        return self.add_dirt(sketch)[:3]

    def draw_figure(self, label: int) -> tuple[Tensor, int | Tensor, float]:
        """Return the texture, labels and height in metres of an object of class `label`."""
        if label == c.RIDER:
            bike = Sketch(1.8, 1.8)
            person = Sketch(1.8, 1.8)
            self._draw_bike(bike)
            self._draw_person(person, hip=(0.68, 0.98), neck=(0.92, 1.5), hands=(1.25, 1.05))
            below = self.add_dirt(bike)
            above = self.add_dirt(person)
            labels = torch.where(above[3] > 0, c.RIDER, c.BIKE).byte()
            return above.where(above[3] > 0, below), labels, 1.8
        width, height, draw = {
            c.VEHICLE: (4.3, 1.5, self._draw_car),
            c.PERSON: (0.8, 1.75, self._draw_person),
            c.BIKE: (1.8, 1.1, self._draw_bike),
            c.SIGN: (0.7, 0.7, self._draw_sign),
            c.OTHERS: (0.7, 1.0, self._draw_clutter),
        }[label]
        sketch = Sketch(width, height)
        draw(sketch)
        return self.add_dirt(sketch), label, height

    def _draw_car(self, sketch: Sketch) -> None:
        body = self.sample_colour([225] * 3, [40] * 3, [160, 35, 35], [40, 70, 140])
        glass = (50, 65, 80)
        tail = self.rng.uniform(0.2, 0.9)
        sketch.draw_polygon([0.05, 0.25, 0, 0.9, tail, 1, tail + 0.5, 1.45, 2.6, 1.47, 3.3, 1,
                        4.15, 0.82, 4.3, 0.55, 4.25, 0.25], body)  # fmt: skip
        sketch.draw_polygon([tail + 0.25, 1, tail + 0.6, 1.37, 2.55, 1.39, 3.1, 1], glass)
        sketch.draw_line([1.95, 0.35, 1.95, 1.4], 0.05, body)
        sketch.draw_line([0.1, 0.28, 4.2, 0.28], 0.08, DARK)
        sketch.draw_box(0, 0.7, 0.25, 0.85, (190, 20, 20))
        sketch.draw_box(3.95, 0.65, 4.2, 0.78, (240, 240, 220))
        for x in (0.85, 3.45):
            sketch.draw_disc(x, 0.34, 0.34, DARK)
            sketch.draw_disc(x, 0.34, 0.2, (175, 175, 180))
            sketch.draw_disc(x, 0.34, 0.12, DARK, rim_width=0.04)

    def _draw_person(
        self,
        sketch: Sketch,
        hip: tuple[float, float] = (0.4, 0.9),
        neck: tuple[float, float] = (0.4, 1.46),
        hands: tuple[float, float] | None = None,
    ) -> None:
        shirt = self.sample_colour()
        trousers = self.sample_colour([40, 50, 85], [45] * 3, [130, 115, 90])
        skin = self.sample_colour([225, 180, 150], [150, 105, 75])
        stride = self.rng.uniform(0.08, 0.25)
        for side in (-1, 1):
            knee = (hip[0] + (0.3 if hands else side * stride * 0.7), hip[1] - 0.4)
            position = (
                hip[0] + side * stride + (0.15 if hands else 0),
                hip[1] - 0.85 + 0.15 * bool(hands),
            )
            sketch.draw_line([hip[0] + side * 0.07, hip[1], *knee, *position], 0.15, trousers)
            sketch.draw_disc(*position, 0.075, DARK)
            hand = hands or (neck[0] + side * 0.28, 0.82)
            sketch.draw_line([neck[0] + side * 0.17, neck[1] - 0.04, *hand], 0.09, shirt)
            sketch.draw_disc(*hand, 0.045, skin)
        sketch.draw_line([*hip, *neck], 0.34, shirt)
        sketch.draw_disc(neck[0], neck[1] + 0.17, 0.11, self.sample_colour(DARK, [90, 60, 35]))
        sketch.draw_disc(neck[0] + 0.015, neck[1] + 0.12, 0.09, skin)

    def _draw_bike(self, sketch: Sketch) -> None:
        for x in (0.36, 1.44):
            for angle in np.arange(0, np.pi, 0.3):
                dx, dy = 0.33 * np.cos(angle), 0.33 * np.sin(angle)
                sketch.draw_line([x - dx, 0.35 - dy, x + dx, 0.35 + dy], 0.004, (170, 170, 170))
            sketch.draw_disc(x, 0.35, 0.35, DARK, rim_width=0.05)
        frame = [0.36, 0.35, 0.8, 0.3, 0.65, 0.8, 0.36, 0.35, 0.65, 0.8, 1.28, 0.85, 0.8, 0.3]
        sketch.draw_line(frame, 0.045, self.sample_colour())
        sketch.draw_line([1.44, 0.35, 1.25, 1.02, 1.1, 1.05], 0.04, self.sample_metal_colour())
        sketch.draw_line([0.65, 0.8, 0.62, 0.93, 0.5, 0.94, 0.76, 0.93], 0.05, DARK)

    def _draw_sign(self, sketch: Sketch) -> None:
        white = (240, 240, 240)
        red = self.sample_colour([200, 30, 35])
        blue = self.sample_colour([25, 75, 180])
        shape = self.rng.integers(4)
        ink = DARK
        if shape == 0:
            sketch.draw_disc(0.35, 0.35, 0.35, red)
            sketch.draw_disc(0.35, 0.35, 0.27, white)
        elif shape == 1:
            sketch.draw_polygon([0, 0.05, 0.7, 0.05, 0.35, 0.68], self.sample_colour(red, DARK))
            sketch.draw_polygon(
                [0.1, 0.11, 0.6, 0.11, 0.35, 0.56], self.sample_colour(white, [240, 200, 40])
            )
        else:
            ink = white
            if shape == 2:
                sketch.draw_disc(0.35, 0.35, 0.35, blue)
            else:
                sketch.draw_box(0, 0.05, 0.7, 0.65, white)
                sketch.draw_box(0.02, 0.07, 0.68, 0.63, self.sample_colour(blue, [20, 110, 70]))
        text = "!" if shape == 1 else str(self.rng.choice(["30", "50", "P", ">", "A1", "<"]))
        sketch.draw_text(0.35, 0.3 if shape == 1 else 0.35, text, 0.32, ink)

    def _draw_clutter(self, sketch: Sketch) -> None:
        if self.rng.random() < 0.45:  # a traffic cone
            orange = self.sample_colour([235, 85, 30], [205, 45, 35])
            for band, low in enumerate(np.arange(0, 0.75, 0.15)):
                below = 0.17 - low * 0.19
                above = 0.17 - (low + 0.15) * 0.19
                corners = [0.35 - below, low, 0.35 + below, low, 0.35 + above, low + 0.15,
                           0.35 - above, low + 0.15]  # fmt: skip
                sketch.draw_polygon(corners, (235, 235, 235) if band % 2 else orange)
            sketch.draw_box(0.12, 0, 0.58, 0.05, self.sample_colour(orange, DARK))
            return
        body = self.sample_metal_colour()
        taper = self.rng.uniform(0, 0.08)
        sketch.draw_polygon([0.08 + taper, 0, 0.62 - taper, 0, 0.62, 0.9, 0.08, 0.9], body)
        sketch.draw_polygon(
            [0.5 - taper, 0, 0.62 - taper, 0, 0.62, 0.9, 0.5, 0.9], tuple(v * 2 // 3 for v in body)
        )
        sketch.draw_line([0.04, 0.92, 0.66, 0.92], 0.1, self.sample_colour(body, DARK))
        sketch.draw_box(0.15, 0.68, 0.45, 0.8, DARK)
        sketch.draw_disc(0.3, 0.42, 0.09, (225, 225, 225), rim_width=0.025)

"""Render the images in docs/images, and their credits: python docs/make_images.py [MODEL]

Needs the `rebuild` extra and what docs/data.md lists for 3D streets. No photo is used.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torchvision.transforms.v2.functional import to_pil_image
from torchvision.utils import make_grid

import lfzoo
from lfzoo.cli.common import DEFAULT_MODEL
from lfzoo.ops.views import list_grid_offsets
from lfzoo.results import visualisation as drawing
from lfzoo.results.fonts import select_font
from lfzoo.synthetic.raytraced.furniture import get_furniture_directory, read_catalogue
from lfzoo.synthetic.raytraced.street import Street
from lfzoo.weights.cards import format_table

IMAGES = Path(__file__).resolve().parent / "images"
OVERVIEW_SEED, WIDE_DISPARITY_SEED = 9, 2
PANEL, GAP, TITLE, TEXT = (480, 360), 12, 44, 26
MARK = (255, 225, 0)
LICENCES = {
    "BlendSwap-CC-0": "CC0",
    "BlendSwap-CC-BY": "CC BY 3.0",
    "KatorLegaz": "CC BY 3.0 US",
    "Reallusion": "CC BY 3.0 US",
    "Scopia": "CC BY 3.0",
}


def draw_text(
    canvas: Image.Image, position: tuple[float, float], text: str, size: int = TEXT
) -> int:
    """Draw `words` from the left middle at `place`, and return their width."""
    text, font = select_font(text, size)
    ImageDraw.Draw(canvas).text(position, text, "black", font, anchor="lm")
    return round(font.getlength(text))


def arrange_panels(rows: Sequence[dict[str, Image.Image]], footer: int = 0) -> Image.Image:
    """Rows of images under their titles."""
    size = len(rows[0]) * (PANEL[0] + GAP) + GAP, len(rows) * (TITLE + PANEL[1]) + GAP + footer
    canvas = Image.new("RGB", size, "white")
    for row, panels in enumerate(rows):
        for column, (title, image) in enumerate(panels.items()):
            left, top = GAP + column * (PANEL[0] + GAP), row * (TITLE + PANEL[1])
            draw_text(canvas, (left, top + TITLE / 2), title)
            canvas.paste(image.resize(PANEL, Image.Resampling.LANCZOS), (left, top + TITLE))
    return canvas


def draw_overview(street: Street, model: lfzoo.LightFieldModel) -> Image.Image:
    """The views, and what `model` makes of them."""
    result = model.predict(street.render(model.views).views, all_views=True)
    thumbnails = street.render(list_grid_offsets((9, 9)), (78, 104)).pixels
    panels = {
        "9\N{MULTIPLICATION SIGN}9 views": to_pil_image(make_grid(thumbnails, 9, 4, pad_value=255)),
        "Centre view": to_pil_image(result.centre_view),
        "Estimated disparity": result.disparity_picture(),
        "Predicted labels": result.overlay(0.7, legend=False),
    }
    canvas = arrange_panels([panels], footer=TITLE)
    left, centre = GAP, canvas.height - (TITLE + GAP) // 2
    for name in (name for name, fraction in result.shares().items() if fraction > 0.001):
        colour = result.class_colours[result.class_names.index(name)]
        blank = torch.zeros(3, 22, 22, dtype=torch.uint8)
        canvas.paste(
            drawing.draw_overlay(blank, blank[0], [colour], opacity=1), (left, centre - 11)
        )
        left += 52 + draw_text(canvas, (left + 30, centre), name, 22)
    return canvas


def draw_explanation(street: Street) -> tuple[Image.Image, list[Image.Image]]:
    """Three views, the disparity and an EPI; and the views of the grid's middle row."""
    rendered = street.render([(0, column) for column in range(-4, 5)], PANEL[::-1])
    views, line = [to_pil_image(view) for view in rendered.pixels], 205
    left, right = 120, 360
    marked = [views[index].copy() for index in (0, 4, 8)]
    for view in marked:
        ImageDraw.Draw(view).line((PANEL[0] // 2, 0, PANEL[0] // 2, PANEL[1]), "white", 2)
    cut = views[4].copy()
    ImageDraw.Draw(cut).line((left, line, right, line), MARK, 3)
    epi = to_pil_image(rendered.pixels[:, :, line, left:right].transpose(0, 1))
    rows = [
        dict(zip(["Leftmost view", "Centre view", "Rightmost view"], marked, strict=True)),
        {
            "Disparity: near is bright": drawing.draw_disparity(rendered.disparity[4], PANEL[::-1]),
            "A row of pixels...": cut,
            "...in each of 9 views: an EPI": epi.resize(PANEL, Image.Resampling.NEAREST),
        },
    ]
    return arrange_panels(rows), views


def format_credits(streets: Sequence[Street], tag: str | None) -> str:
    entries = read_catalogue(get_furniture_directory())
    used = [entries[name] for street in streets for name in street.models]
    authors = sorted({(e.archive.stem, e.creator, LICENCES[e.archive.stem]) for e in used})
    return f"""# Image credits

The images in these docs are simulated streets from the `test` split of
[lfzoo's renderer](../data.md#3d-streets): number {OVERVIEW_SEED} in the README, with the
disparity and labels that `{tag}` predicts, and number {WIDE_DISPARITY_SEED} in
[What a light field is](../light_fields.md). `python docs/make_images.py` makes them and this page.

They show 3D models from the Sweet Home 3D furniture libraries (www.sweethome3d.com), as packaged in
Debian's `sweethome3d-furniture`, rescaled and recoloured. Their copyright notices are
[in the model card](../../MODEL_CARD.md#credits).

{format_table(["Library", "Author", "Licence"], authors)}
"""


def main(name: str = DEFAULT_MODEL) -> None:
    IMAGES.mkdir(exist_ok=True)
    model = lfzoo.create_model(name, pretrained=True)
    streets = [Street("test", seed) for seed in (OVERVIEW_SEED, WIDE_DISPARITY_SEED)]
    jpeg = {"quality": 80, "subsampling": 0, "optimize": True}
    draw_overview(streets[0], model).save(IMAGES / "overview.jpg", **jpeg)
    canvas, views = draw_explanation(streets[1])
    canvas.save(IMAGES / "light_field.jpg", **jpeg)
    views = [view.resize((360, 270), Image.Resampling.LANCZOS) for view in views]
    frames = [*views[1:], *views[-2:0:-1]]
    views[0].save(
        IMAGES / "sweep.webp", save_all=True, append_images=frames, duration=90, quality=55
    )
    (IMAGES / "CREDITS.md").write_text(format_credits(streets, model.origin), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])

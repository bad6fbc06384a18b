"""Seeded pictures of shapes and bar charts, and reading them back from their pixels."""

from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image as Pillow
from PIL import ImageDraw

from grpo_lab.core.images import Image

SIZE, CELL = 384, 128
COLOURS = {"red": (220, 40, 40), "green": (30, 160, 60), "blue": (40, 80, 220), "yellow": (240, 200, 20)}
SHAPES = ("circle", "square", "triangle")
BASE, UNIT, HIGHEST = 360, 26, 12  # a chart's axis, its pixels a unit, and its top


class Thing(NamedTuple):
    colour: str
    shape: str  # or bar
    height: int = 0  # a bar's


def draw_shapes(rng: Random) -> tuple[Image, list[Thing]]:
    picture, things = Pillow.new("RGB", (SIZE, SIZE), "white"), []
    pen = ImageDraw.Draw(picture)
    for cell in rng.sample(range(9), rng.randint(1, 6)):
        thing, radius = Thing(rng.choice(list(COLOURS)), rng.choice(SHAPES)), rng.randint(30, 48)
        x, y = (CELL * place + CELL // 2 + rng.randint(-12, 12) for place in divmod(cell, 3))
        box, fill = (x - radius, y - radius, x + radius, y + radius), COLOURS[thing.colour]
        if thing.shape == "triangle":
            pen.polygon([(x, box[1]), (box[0], box[3]), (box[2], box[3])], fill)
        else:
            (pen.ellipse if thing.shape == "circle" else pen.rectangle)(box, fill)
        things.append(thing)
    return Image.of(picture), sorted(things)


def draw_chart(rng: Random) -> tuple[Image, list[Thing]]:
    picture, count = Pillow.new("RGB", (SIZE, SIZE), "white"), rng.randint(2, len(COLOURS))
    pen, pairs = (
        ImageDraw.Draw(picture),
        zip(rng.sample(list(COLOURS), count), rng.sample(range(1, HIGHEST + 1), count), strict=True),
    )
    things, spacing = [Thing(colour, "bar", height) for colour, height in pairs], (SIZE - 40) // count
    pen.line([(20, 20), (20, BASE), (SIZE - 10, BASE)], "black", 2)
    for place, thing in enumerate(things):
        left, top = 36 + spacing * place + rng.randint(0, 8), BASE - UNIT * thing.height
        pen.rectangle((left, top, left + spacing - 24, BASE - 1), COLOURS[thing.colour])
        pen.text((left + spacing // 2 - 12, top - 3), str(thing.height), "black", anchor="ms", font_size=28)
    return Image.of(picture), sorted(things)


def look_at(image: Image) -> list[Thing]:
    """By each patch of colour's share of the box around it, or in a chart by its height."""
    from scipy import ndimage  # slow to import, and the registry imports every environment

    pixels, things = np.asarray(image.pixels()), []
    is_chart = not pixels[BASE // 2, 20].any()
    for colour, value in COLOURS.items():
        patches, _ = ndimage.label((pixels == value).all(axis=2))
        for box in ndimage.find_objects(patches):
            filled, height = (patches[box] > 0).mean(), box[0].stop - box[0].start
            if is_chart:
                things.append(Thing(colour, "bar", round(height / UNIT)))
            elif filled > 0.9:
                things.append(Thing(colour, "square"))
            else:
                things.append(Thing(colour, "circle" if filled > 0.65 else "triangle"))
    return sorted(things)

"""Draws the images that configs/shapes.yaml trains on: a folder each of rings, crosses and triangles."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

EACH = 20


def draw(kind: str, random: np.random.Generator) -> Image.Image:
    side = int(random.integers(40, 56))
    image = Image.new("P", (side, side))
    image.putpalette([*map(int, random.integers(0, 60, 3)), *map(int, random.integers(170, 256, 3))])
    radius = side * random.uniform(0.25, 0.35)
    x, y = side * random.uniform(0.4, 0.6, 2)
    pen = ImageDraw.Draw(image)
    if kind == "ring":
        pen.ellipse([x - radius, y - radius, x + radius, y + radius], outline=1, width=4)
    elif kind == "cross":
        pen.line([x - radius, y, x + radius, y], 1, 4)
        pen.line([x, y - radius, x, y + radius], 1, 4)
    else:
        pen.regular_polygon((x, y, radius), 3, rotation=random.uniform(-15, 15), fill=1)
    return image


def main() -> None:
    random = np.random.default_rng(0)
    for kind in ("cross", "ring", "triangle"):
        folder = Path(__file__).with_name("images") / kind
        folder.mkdir(parents=True, exist_ok=True)
        for i in range(EACH):
            draw(kind, random).save(folder / f"{i:02}.png", optimize=True)


if __name__ == "__main__":
    main()

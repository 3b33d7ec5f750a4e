"""Images side by side, each under its name."""

import math
from collections.abc import Mapping

from PIL import Image

from labkit.plots.style import INK, WIDTH, Picture

MOST_ACROSS = 6
TALLEST = 2.2  # inches


def draw_images(images: Mapping[str, Image.Image]) -> Picture:
    across = min(len(images), MOST_ACROSS)
    down = math.ceil(len(images) / across)
    height = min(TALLEST, WIDTH / across * max(image.height / image.width for image in images.values()))
    picture = Picture(down * (height + 0.35))
    for place, (name, image) in enumerate(images.items(), 1):
        axes = picture.add_subplot(down, across, place)
        axes.imshow(image)
        axes.set(xticks=[], yticks=[])
        axes.set_title(name, fontsize=9, color=INK)
    return picture

"""A question about the learner's own picture."""

from collections.abc import Callable
from typing import Any

import ipywidgets as ui

from labkit.foundation.inputs.image_cache import read_image
from labkit.foundation.models.model import Model
from labkit.foundation.results.run import Run
from labkit.plots.style import Picture
from labkit.teaching.images import MOST_TILES, ask, draw_tiles, with_tiles
from labkit.widgets.controls import uploaded
from labkit.widgets.experiment import Trial


class OwnPicture(Trial):
    """`example` is asked about until a file is uploaded."""

    def __init__(self, model: Model, example: Any) -> None:
        super().__init__(self._answer, question="What is in this picture?", tiles_across=(*range(1, MOST_TILES + 1),))
        self.model, self.example = model, example
        self.upload = ui.FileUpload(accept="image/*", multiple=False)
        self.box.children = [self.upload, *self.box.children]

    def _answer(self, generate: Callable[..., Run], question: str, tiles_across: int) -> tuple[Picture, str]:
        name, source = uploaded(self.upload) or ("The lesson's picture", self.example)
        model, image = with_tiles(self.model, tiles_across), read_image(source, name)
        run = generate(model, [ask(image, question)], max_new_tokens=48)
        picture, tiles = draw_tiles(model, image)
        encoding = sum(pass_.seconds for pass_ in run.trace.of("encoder"))
        cut = " […]" if run.finish_reasons[0] == "length" else ""
        times = f"{run.seconds:.1f} s, of which the encoder took {encoding:.1f} s."
        return picture, f"{name}: {run.texts[0].strip()}{cut}\n{times}\n{tiles}"

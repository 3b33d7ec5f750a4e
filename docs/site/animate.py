"""Make the README's animation from two real runs: `python -m docs.site.animate`. It needs Chromium."""

import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import labkit
from labkit.data import builtin
from labkit.foundation.models import names

FRAMES, FRAME_MS, LAST_FRAME_MS = 60, 130, 2500
WIDTH = 980  # pixels


def race() -> str:
    """Each side is the median of three runs."""
    model, prompts = labkit.load(names.CPU_TARGET), builtin.code_edits(2).prompts[1:]

    def median_run(**options: object) -> labkit.Run:
        runs = [labkit.generate(model, prompts, max_new_tokens=64, **options) for _ in range(3)]
        return sorted(runs, key=lambda run: run.seconds)[1]

    plain, drafted = median_run(), median_run(draft="lookup", draft_tokens=8)
    assert plain.token_ids == drafted.token_ids
    return plain.replay(drafted, ["one token in each pass", "speculative decoding"]).html()


def film(html: str) -> list[Image.Image]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 900})
        page.set_content(html)
        page.get_by_text("The pass", exact=True).click()  # folds it
        page.add_style_tag(content="body { margin: 0 }")
        frames: list[Image.Image] = []
        for _ in range(2):  # in the first round, the views grow to their full size
            frames = []
            for number in range(FRAMES + 1):
                page.get_by_label("Time").evaluate("(bar, at) => { bar.value = at; bar.oninput(); }", number / FRAMES)
                frames.append(Image.open(io.BytesIO(page.locator(".player").screenshot())).convert("RGB"))
        return frames


if __name__ == "__main__":
    frames = film(race())
    palette = frames[FRAMES // 2].quantize(128, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames[FRAMES // 10 :])
    durations = [FRAME_MS] * len(rest) + [LAST_FRAME_MS]
    first.save(Path(__file__).parents[1] / "replay.gif", save_all=True, append_images=rest, duration=durations, loop=0)

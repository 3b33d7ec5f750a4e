"""Mistakes to switch on, and a game that hides which one is on."""

import random
from collections.abc import Callable
from functools import cache
from typing import Any

from labkit.data import builtin
from labkit.foundation.models.model import Model
from labkit.foundation.typecheck import typed
from labkit.plots import draw_pass
from labkit.plots.style import Picture
from labkit.teaching.mistakes import MISTAKES, Outcome, make_mistake
from labkit.teaching.variants import with_window
from labkit.widgets.controls import control, flow
from labkit.widgets.explorer import PassExplorer


class MistakePanel(PassExplorer):
    """`source(**values)` makes a mistake. The panel opens on the first pass that has a wrong cell."""

    @typed
    def __init__(self, source: Outcome | Callable[..., Outcome], **controls: Any) -> None:
        super().__init__(source if callable(source) else lambda: source, **controls)

    def arrive(self, subject: Outcome) -> None:
        self.slider.value = subject.first_wrong_pass or 0

    def picture(self, subject: Outcome, number: int, row: int | None) -> tuple[Picture, str]:
        return draw_pass(subject.run, number, row, subject.foreign), f"{subject.mistake.explanation}\n\n{subject}"


class FindTheBug(MistakePanel):
    """Only mistakes that a picture can reveal are in the game. Each comes once before any comes again."""

    @typed
    def __init__(self, model: Model, seed: int | None = None) -> None:
        self.model, self.random, self.revealed = model, random.Random(seed), False
        self.windowed = cache(lambda: with_window(model, 8))
        self.names = [name for name in MISTAKES if name not in ("unprocessed_bonus", "stop_together")]
        self.deck = self.random.sample(self.names, len(self.names))
        self.secret, self.verdict = self.deck.pop(), ""
        self.guess = control("your guess", {MISTAKES[name].title: name for name in self.names})
        super().__init__(self._hide)
        check = self.button("Check", self.check, "primary")
        actions = [self.guess, check, self.button("Show me", self.give_up), self.button("Another bug", self.deal)]
        self.box.children = [flow(actions), *self.box.children]

    def check(self) -> None:
        if self.guess.value == self.secret:
            self._reveal("Right.")
        else:
            self.verdict = (
                "Not that one. Go through the passes: is each position right, and each column that may be seen?"
            )
            self.refresh()

    def give_up(self) -> None:
        self._reveal(f"It was: {MISTAKES[self.secret].title}.")

    def _reveal(self, verdict: str) -> None:
        self.revealed, self.verdict = True, f"{verdict} The wrong cells are now outlined."
        if isinstance(self.shown, Outcome):
            self.slider.value = self.shown.first_wrong_pass or 0
        self.refresh()

    def deal(self) -> None:
        if not self.deck:  # the last one goes to the bottom, so that it does not come twice running
            others = [name for name in self.names if name != self.secret]
            self.deck = [self.secret, *self.random.sample(others, len(others))]
        self.secret = self.deck.pop()
        self.revealed, self.verdict = False, ""
        self.subject.cache_clear()
        self.refresh()

    def arrive(self, subject: Outcome) -> None:
        self.slider.value = int(subject.run.trace[0].kind == "prefix")

    def picture(self, subject: Outcome, number: int, row: int | None) -> tuple[Picture, str]:
        verdict = f"Bug {len(self.names) - len(self.deck)} of {len(self.names)}. {self.verdict}"
        if self.revealed:
            picture, caption = super().picture(subject, number, row)
            return picture, f"{verdict}\n{caption}"
        clues = f"Got:      {subject.run.texts}\nExpected: {subject.reference.texts}"
        return draw_pass(subject.run, number, row, subject.foreign, mark=False), f"{verdict}\n{clues}"

    def _hide(self) -> Outcome:
        model = self.windowed() if self.secret == "gap_under_window" else self.model
        options: dict[str, Any] = {"max_new_tokens": 4}
        if self.secret == "stale_drafts":
            options |= {"draft": lambda tokens, k: tokens[1 : k + 1], "draft_tokens": 2}
        return make_mistake(self.secret, model, builtin.tiny_prompts(prefix=True), **options)

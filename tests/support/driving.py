"""Moving every control of a panel, as a learner might. nbval never does."""

import ipywidgets as ui
from matplotlib.text import Text

NASTY = ["<script>alert(1)</script>", "$x^$", "日本語 😀", "=1+1"]


def settings_of(widget):
    if isinstance(widget, ui.Checkbox):
        return [("value", not widget.value), ("value", widget.value)]
    if isinstance(widget, ui.IntSlider):
        ends = {widget.min, (widget.min + widget.max) // 2, widget.max} - {widget.value}
        return [("value", value) for value in [*sorted(ends), widget.value]]
    if isinstance(widget, ui.Text):
        return [("value", "<b>$x^$"), ("value", widget.value)]
    return [("index", index) for index in [*(i for i in range(len(widget.options)) if i != widget.index), widget.index]]


def press_run(panel):
    """If it has that button. Returns its refusal, in a list."""
    if "Run" in panel.buttons and not panel.buttons["Run"].disabled:
        panel.buttons["Run"].click()
    if panel.failure:
        raise panel.failure
    return [panel.refusal] * bool(panel.refusal)


def drive(panel, idle=None):
    """Each control through its other values and back, pressing Run if there is one. Returns the refusals.

    `idle` gets the controls of a live panel that changed nothing in the view that it opened on.
    """
    refusals = press_run(panel)
    for name, widget in list(panel.controls.items()):
        before, views = (panel.image.value, panel.message.value), set()
        *others, opening = settings_of(widget)
        for trait, value in others:
            setattr(widget, trait, value)
            refusals += press_run(panel)
            views.add((panel.image.value, panel.message.value))
        if idle is not None and views == {before} and not widget.disabled and "Run" not in panel.buttons:
            idle.append(name)
        setattr(widget, *opening)
    return refusals


def words_in(picture):
    """Every text in it, once it has been rendered."""
    picture.png()
    return [text.get_text() for text in picture.findobj(Text)]

"""Moving a panel through its settings, as a learner would. A control's value is its place among its labels."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import ipywidgets as ui

from labkit.widgets import Experiment, FindTheBug, MistakePanel, Panel, PassExplorer, Trial
from labkit.widgets.controls import control

Groups = Sequence[Sequence[str]]  # of controls' names
OF_A_PASS = ("pass_number", "row")  # the controls that every explorer has


def labels_of(widget: Any) -> list[str]:
    if isinstance(widget, ui.Checkbox):
        return ["off", "on"]
    if isinstance(widget, ui.IntSlider):
        return [str(value) for value in range(widget.min, widget.max + 1)]
    return [widget.value] if isinstance(widget, ui.Text) else [label for label, _ in widget.options]


def place_of(widget: Any) -> int:
    """Among its labels."""
    if isinstance(widget, ui.Checkbox | ui.IntSlider):
        return int(widget.value) - getattr(widget, "min", 0)
    return 0 if isinstance(widget, ui.Text) else widget.index


def kind_of_control(widget: Any) -> str:
    kinds = {ui.Checkbox: "checkbox", ui.IntSlider: "slider", ui.SelectionSlider: "slider", ui.Text: "text"}
    return kinds.get(type(widget), "menu")


def move(widget: Any, place: int) -> None:
    if isinstance(widget, ui.Checkbox | ui.IntSlider):
        widget.value = type(widget.value)(place + getattr(widget, "min", 0))
    elif not isinstance(widget, ui.Text):
        widget.index = place


def settings_of(controls: dict[str, Any], together: Groups = ()) -> list[dict[str, int]]:
    """All of them. Those that differ least from the present one come first."""
    present = {name: place_of(widget) for name, widget in controls.items()}

    def distance(setting: dict[str, int]) -> float:
        changed = {name for name in setting if setting[name] != present[name]}
        return min(len(changed), 1.5) if any(changed <= set(group) for group in together) else len(changed)

    every = product(*(range(len(labels_of(widget))) for widget in controls.values()))
    return sorted((dict(zip(controls, places, strict=True)) for places in every), key=distance)


def set_all(panel: Any, controls: dict[str, Any], setting: dict[str, int]) -> None:
    """With one drawing at the end, if anything has changed."""
    changes = {name: place for name, place in setting.items() if place != place_of(controls[name])}
    panel.drawing = True
    for name, place in changes.items():
        move(controls[name], place)
    panel.drawing = False
    if changes and isinstance(panel, Panel):
        panel.refresh()


def of_panel(panel: Panel, controls: dict[str, Any], together: Groups) -> Iterator[None]:
    """Each tour yields whenever the panel shows a state to keep."""
    for setting in settings_of(controls, together):
        set_all(panel, controls, setting)
        yield


def of_explorer(panel: PassExplorer, controls: dict[str, Any]) -> Iterator[None]:
    """Every pass of every run, and after that the other rows' masks."""
    runs, start = settings_of({name: w for name, w in controls.items() if name not in OF_A_PASS}), panel.slider.value
    for of_rows, setting in product((False, True), runs):
        set_all(panel, controls, setting | {"row": 0})
        if not isinstance(panel, MistakePanel):  # which moves to its first wrong pass
            panel.slider.value = start
        for number in sorted(range(panel.slider.max + 1), key=lambda number: abs(number - panel.slider.value)):
            if not of_rows:
                set_all(panel, controls, {"pass_number": number})
                yield
            for row in range(1, len(panel.row.options)) if of_rows else ():
                set_all(panel, controls, {"pass_number": number, "row": row})
                if panel.row.disabled:
                    break
                yield


def of_trial(panel: Trial, controls: dict[str, Any], runs: int, together: Groups) -> Iterator[None]:
    """Each run stands alone beside the bars that the panel opened with."""
    found = inspect.getclosurevars(panel.draw)
    held = [*found.nonlocals.values(), *found.globals.values()]
    before = [(each, each.copy()) for each in held if type(each) is dict]
    bars = dict(panel.runs) if isinstance(panel, Experiment) else {}
    switches = {name: widget for name, widget in controls.items() if name != "pricing"}
    for setting in settings_of(switches, together)[:runs]:
        for each, content in before:
            each.clear()
            each |= content
        if isinstance(panel, Experiment):
            panel.runs, panel.count = bars.copy(), 0
        set_all(panel, controls, setting)
        panel.buttons["Run"].click()
        yield from of_prices(controls)


def of_prices(controls: dict[str, Any]) -> Iterator[None]:
    yield
    if pricing := controls.get("pricing"):
        for place in range(1, len(pricing.options)):
            move(pricing, place)
            yield
        move(pricing, 0)


def as_menus(panel: FindTheBug) -> dict[str, Any]:
    """Its buttons deal and reveal. Here a menu and a checkbox do."""
    order = [panel.secret, *reversed(panel.deck)]
    controls = {"bug": control("bug", range(1, len(order) + 1)), "answer": control("show the answer", False)}

    def deal(_: object) -> None:
        bug = controls["bug"].index
        panel.deck, panel.drawing = order[bug:][::-1], False  # a button draws, and then moves to the right pass
        panel.deal()
        if controls["answer"].value:
            panel.give_up()

    for widget in controls.values():
        widget.observe(deal, "value")
    return controls


def menu_for(box: Any, texts: list[str]) -> Any:
    menu = control(box.description, [box.value, *texts])
    ui.dlink((menu, "value"), (box, "value"))
    return menu

"""The picture of a batch of the user's own, from `labkit.check_batch`."""

from collections.abc import Sequence
from typing import Any

from labkit.plots.passes import KEY_TITLE, MAX_ROWS
from labkit.plots.sheet import Cell, Fed, Pen, Sheet
from labkit.plots.style import Picture


def draw_batch(report: Any) -> Picture:
    rows, width = report.ids.shape
    cached, fed = report.cached, report.own.clone()
    fed[:, :cached] = False
    misplaced, attended = (report.positions != report.ranks) & fed, report.mask & ~report.own
    badness = misplaced.sum(1) + attended.sum(1) + (~report.own).sum(1) + width * ~report.own[:, -1]
    worst = badness.argsort(descending=True, stable=True)[:MAX_ROWS].tolist()
    lines = {}
    for row in sorted(worst):
        tables = (report.ids, report.own, report.positions, report.mask, misplaced, attended)
        cells = []
        for column, values in enumerate(zip(*(table[row].tolist() for table in tables), strict=True)):
            token, own, position, key, bad_position, bad_key = values
            flags = {"position": bad_position, "key": bad_key, "token": column == width - 1 and not own}
            cell = Cell(token if token >= 0 else None, "prompt" if own else "pad", str(int(key)), column < cached)
            cell.fed = None if cell.cached else Fed(token, cell.role, position)
            cell.wrong = frozenset(part for part in flags if flags[part])
            cells.append(cell)
        lines[f"row {row}"] = cells

    def mask(query: int) -> tuple[Sequence[bool], Sequence[bool]]:
        visible, expected = (report.full_mask(worst[0], right, slice(query, query + 1))[0] for right in (False, True))
        return visible.tolist(), (visible != expected).tolist()

    sheet = Sheet(
        f"Your batch: {rows} rows, {cached} cached and {width - cached} fed columns",
        lines,
        report.labels,
        KEY_TITLE,
        f"The full mask of row {worst[0]}: which keys each of its fed tokens may look at.",
        f"row {worst[0]}",
        set(fed[worst[0]].nonzero().flatten().tolist()) or {width - 1},
        mask,
    )
    return Pen(sheet).draw()

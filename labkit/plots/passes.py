"""The picture of one pass: what is fed, at which positions, and which keys it may look at."""

from collections.abc import Sequence

import torch

from labkit.errors import LabkitError
from labkit.foundation.image_tokens import image_of
from labkit.foundation.results.run import Run
from labkit.plots.audit import Strays, audit, wrong_cells
from labkit.plots.sheet import Cell, Fed, Pen, Sheet
from labkit.plots.style import Picture
from labkit.textbook.caches.store import SHARED_ROW
from labkit.textbook.passes import Pass
from labkit.textbook.row import Feed

MAX_ROWS = 3
KEYS = "The keys that attention reads (pale and slanted: from the cache), "
KEY_TITLE = KEYS + "and the attention_mask: 1 to use, 0 to hide"


def draw_pass(
    run: Run, number: int = 0, row: int | None = None, strays: Strays | None = None, mark: bool = True
) -> Picture:
    """Pass `number` of the run. The full mask is that of prompt `row`, by default the one with most pads.

    `strays` comes from a deliberate mistake. With it, wrong cells are outlined, unless `mark` is off.
    """
    if not -len(run.trace) <= number < len(run.trace):
        raise LabkitError(f"The run has {len(run.trace)} passes, counted from 0, so there is no pass {number}.")
    step = run.trace[number]
    title = f"Pass {number % len(run.trace)}: {step.kind}"
    if not step.feeds:
        picture = Picture(0.6)
        picture.text(0.01, 0.4, f"{title}, {step.seconds * 1e3:.0f} ms. An encoder has no causal mask: all see all.")
        return picture
    in_rows = [(feed, (strays or {}).get(feed.row, {})) for feed in step.feeds]
    pads = step.pad_tokens + sum(own.get(i) == "pad" for feed, own in in_rows for i in range(feed.start, feed.end))
    title += f", {step.layout} layout. Tokens fed: {step.tokens_computed}, pads: {pads}; {step.seconds * 1e3:.0f} ms"
    title += ", estimated" if run.estimated else ""
    if len(step.feeds) > MAX_ROWS:
        title += f" ({MAX_ROWS} of {len(step.feeds)} rows)"
    sheet = sheet_of(step, row, strays or {}, strays if mark and step.model == "target" else None)
    sheet.title, sheet.labels = title, run.labels
    if step.model == "target" and run.environment.get("takes_positions") is False:
        sheet.position_title += ": this model is given none, and works them out itself"
    return Pen(sheet).draw()


def sheet_of(step: Pass, row: int | None, strays: Strays, marks: Strays | None) -> Sheet:
    """Rows are shown in the order of their prompts, wherever they stood in the pass."""
    places = sorted(range(len(step.feeds)), key=lambda i: step.feeds[i].row)

    def oddness(index: int) -> tuple[int, int]:
        feed = step.feeds[index]
        return len(feed.pads) + len(strays.get(feed.row, ())), len(feed.draft)

    focus = step.rows.index(row) if row in step.rows else max(places, key=oddness)
    chosen = list(dict.fromkeys([focus, places[0], places[-1], places[len(places) // 2], *places]))[:MAX_ROWS]
    lines = {i: _cells(step, i, strays, marks) for i in places if i in chosen}
    sheet = _packed(step, lines) if step.packed else _rectangle(step, lines, focus, marks)
    if step.window:
        sheet.mask_title += f" Window: {step.window}."
    return sheet


def line_name(step: Pass, index: int) -> str:
    feed = step.feeds[index]
    name = "prefix" if feed.row == SHARED_ROW else f"row {feed.row}"
    return name if step.rows.count(feed.row) == 1 else f"{name} ({step.rows[:index].count(feed.row) + 1})"


def _cells(step: Pass, index: int, strays: Strays, marks: Strays | None) -> list[Cell]:
    feed = step.feeds[index]
    foreign = {
        i: role
        for i, role in strays.get(feed.row, {}).items()
        if i < feed.known and (role == "pad" or marks is not None)
    }
    cells = [
        Cell(token, foreign.get(i) or ("image" if image_of(token) else feed.role(i)), cached=i < feed.start)
        for i, token in enumerate(feed.tokens())
    ]
    if step.packed:
        for cell, token, position in zip(cells[feed.start :], feed.tokens(feed.start), feed.positions, strict=True):
            cell.fed = Fed(token, cell.role, position)
        return cells
    cells[feed.pads.start : feed.pads.start] = [Cell(None, "pad", cached=False) for _ in feed.pads]
    for cell, key in zip(cells, step.attention_mask[index], strict=True):
        cell.mask = str(key)
    ids, positions = step.input_ids[index], step.position_ids[index]
    for column, (token, position) in enumerate(zip(ids, positions, strict=True), step.columns - step.width):
        is_filler = column < step.columns - feed.count
        cells[column].fed = Fed(token, "pad" if is_filler else cells[column].role, position)
    if marks is not None:
        found = audit(step, index, marks)
        for part, columns in (("position", found.positions), ("token", found.tokens), ("key", found.keys)):
            for column in columns:
                cells[column].wrong |= {part}
    return cells


def _rectangle(step: Pass, lines: dict[int, list[Cell]], focus: int, marks: Strays | None) -> Sheet:
    def mask(query: int) -> tuple[Sequence[bool], Sequence[bool]]:
        visible = step.visible(focus, torch.tensor([query]), torch.arange(step.columns))
        wrong = visible & False if marks is None else wrong_cells(step, focus, marks, torch.tensor([query]))
        return visible[0].tolist(), wrong[0].tolist()

    name = line_name(step, focus)
    return Sheet(
        "",
        {line_name(step, i): cells for i, cells in lines.items()},
        {},
        KEY_TITLE,
        f"The full mask of {name}: which keys each of its fed tokens may look at.",
        name,
        set(range(step.columns - step.feeds[focus].count, step.columns)),
        mask,
    )


def _packed(step: Pass, lines: dict[int, list[Cell]]) -> Sheet:
    """One line: the prefix that these rows share, then each row's own tokens."""
    shared = _stored_once([step.feeds[i] for i in lines])
    cells, owners = next(iter(lines.values()))[:shared], [(-1, index) for index in range(shared)]
    for cell in cells:
        cell.mask = "all"
    for i, line in lines.items():
        name = line_name(step, i).partition(" (")[0]
        for index, cell in enumerate(line[shared:], shared):
            cell.mask = name
            cells.append(cell)
            owners.append((i, index))

    def mask(query: int) -> tuple[Sequence[bool], Sequence[bool]]:
        asker, place = owners[query]
        visible = step.visible(asker, torch.tensor([place]), torch.arange(step.feeds[asker].end))[0].tolist()
        return [owner in (-1, asker) and visible[index] for owner, index in owners], [False] * len(owners)

    key_title = KEYS + "and whose they are. No pads, so no attention_mask"
    mask_title = "The full mask: which keys each fed token may look at."
    queries = {column for column, cell in enumerate(cells) if cell.fed}
    return Sheet("", {"packed": cells}, {}, key_title, mask_title, "packed", queries, mask)


def _stored_once(feeds: list[Feed]) -> int:
    length = min(min(feed.shared, feed.start) for feed in feeds)
    return length if all(feed.history[:length] == feeds[0].history[:length] for feed in feeds) else 0

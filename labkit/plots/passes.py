"""The picture of one pass: its ids, position_ids, 2D mask and full attention mask."""

from typing import TYPE_CHECKING

from labkit.errors import LabkitError
from labkit.plots.sheet import Cell, Pen, Sheet
from labkit.plots.style import Picture
from labkit.results.run import Run
from labkit.results.trace import SHARED_ROW, Feed, Pass
from labkit.teaching.audit import Strays, audit

if TYPE_CHECKING:
    from labkit.teaching.batch_check import Report

MAX_ROWS = 3
KEY_TITLE = "attention_mask (2D): 1 where the row has a token, 0 where it must not look"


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
    marks = strays if mark and step.model == "target" else None
    places = range(len(step.feeds))
    odd = [len(step.feeds[i].pads) + len((strays or {}).get(step.feeds[i].row, ())) for i in places]
    focus = step.rows.index(row) if row in step.rows else max(places, key=lambda i: (odd[i], len(step.feeds[i].draft)))
    shown = sorted(list(dict.fromkeys([focus, 0, places[-1], len(places) // 2, *places]))[:MAX_ROWS])
    if len(shown) < len(places):
        title += f" ({len(shown)} of {len(places)} rows)"
    lines = {i: _cells(step, i, strays or {}, marks) for i in shown}
    sheet = _packed(step, lines) if step.packed else _rectangle(step, lines, focus, marks)
    sheet.title, sheet.labels = title, run.labels
    if step.window:
        sheet.mask_title += f" Window: {step.window}."
    return Pen(sheet).draw()


def _name(step: Pass, index: int) -> str:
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
    cells = [Cell(token, foreign.get(i) or feed.role(i)) for i, token in enumerate(feed.tokens())]
    cells[feed.pads.start : feed.pads.start] = [Cell(None, "pad") for _ in feed.pads]
    if step.packed:
        for cell, position in zip(cells[feed.start :], feed.positions, strict=True):
            cell.position = position
        return cells
    ids, positions, first = step.input_ids[index], step.position_ids[index], step.columns - step.width
    for column, (token, position) in enumerate(zip(ids, positions, strict=True), first):
        is_filler = column < step.columns - feed.count
        cells[column] = Cell(token, "pad" if is_filler else cells[column].role, position)
    for cell, key in zip(cells, step.attention_mask[index], strict=True):
        cell.key = str(key)
    if marks is not None:
        found = audit(step, index, marks)
        for part, columns in (("position", found.positions), ("token", found.tokens), ("key", found.keys)):
            for column in columns:
                cells[column].wrong.add(part)
    return cells


def _rectangle(step: Pass, lines: dict[int, list[Cell]], focus: int, marks: Strays | None) -> Sheet:
    visible, first = step.full_mask(focus).numpy(), step.columns - step.feeds[focus].count
    wrong = audit(step, focus, marks).mask.numpy() if marks is not None else visible & False
    return Sheet(
        "",
        {_name(step, i): cells for i, cells in lines.items()},
        {},
        KEY_TITLE,
        f"The full mask of {_name(step, focus)}: which columns each of its fed tokens may look at.",
        _name(step, focus),
        set(range(first, step.columns)),
        lambda query, key: (bool(visible[query - first, key]), bool(wrong[query - first, key])),
    )


def _packed(step: Pass, lines: dict[int, list[Cell]]) -> Sheet:
    """One line: the prefix that these rows share, then each row's own tokens."""
    feeds = [step.feeds[i] for i in lines]
    shared = _stored_once(feeds)
    cells, owners = next(iter(lines.values()))[:shared], [(-1, index) for index in range(shared)]
    for cell in cells:
        cell.key = "all"
    for i, line in lines.items():
        for index, cell in enumerate(line[shared:], shared):
            cell.key = _name(step, i).partition(" (")[0]
            cells.append(cell)
            owners.append((i, index))
    masks = {i: step.full_mask(i).numpy() for i in lines}

    def mask(query: int, key: int) -> tuple[bool, bool]:
        (asker, place), (owner, index) = owners[query], owners[key]
        return owner in (-1, asker) and bool(masks[asker][place - step.feeds[asker].start, index]), False

    key_title = "No pads, so no 2D mask. Instead, attention is told which row each token belongs to:"
    mask_title = "The full mask: which columns each fed token may look at."
    queries = {column for column, cell in enumerate(cells) if cell.position is not None}
    return Sheet("", {"packed": cells}, {}, key_title, mask_title, "packed", queries, mask)


def _stored_once(feeds: list[Feed]) -> int:
    length = min(min(feed.shared, feed.start) for feed in feeds)
    return length if all(feed.history[:length] == feeds[0].history[:length] for feed in feeds) else 0


def draw_batch(report: "Report") -> Picture:
    """A batch of the user's own, from `labkit.check_batch`."""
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
            cell = Cell(token if token >= 0 else None, "prompt" if own else "pad", key=str(int(key)))
            cell.position, cell.wrong = position if column >= cached else None, {part for part in flags if flags[part]}
            cells.append(cell)
        lines[f"row {row}"] = cells
    visible, expected = report.full_mask(worst[0]).numpy(), report.full_mask(worst[0], True).numpy()
    sheet = Sheet(
        f"Your batch: {rows} rows, {cached} cached and {width - cached} fed columns",
        lines,
        report.labels,
        KEY_TITLE,
        f"The full mask of row {worst[0]}: which columns each of its fed tokens may look at.",
        f"row {worst[0]}",
        set(fed[worst[0]].nonzero().flatten().tolist()) or {width - 1},
        lambda q, k: (bool(visible[q - cached, k]), bool(visible[q - cached, k] != expected[q - cached, k])),
    )
    return Pen(sheet).draw()

"""The course's picture of a pass, drawn from the tensors that were overheard."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from labkit.debugging.record import Line, SeenPass, Tables
from labkit.debugging.subject import Subject
from labkit.plots.passes import KEY_TITLE, MAX_ROWS
from labkit.plots.sheet import Cell, Fed, Pen, Sheet
from labkit.plots.style import Picture
from labkit.textbook.passes import may_see


def draw_seen(subject: Subject, pass_: SeenPass, number: int, place: int | None = None) -> Picture:
    """The full mask is that of row `place`, by default the first wrong one, or the one with most pads."""
    if not pass_.lines:
        picture = Picture(0.6)
        picture.text(0.01, 0.4, f"Pass {number} could not be read.")
        return picture
    return Pen(sheet_of(subject, pass_, number, place)).draw()


def sheet_of(subject: Subject, pass_: SeenPass, number: int, place: int | None = None) -> Sheet:
    ranked = sorted(pass_.lines, key=lambda line: (line.place != place, not line.findings, not line.count, line.end))
    focus, name = ranked[0], f"row {ranked[0].place}"
    shown = [focus] if any(line.cut_out for line in ranked) else ranked[:MAX_ROWS]
    lines = {f"row {line.place}": _cells(pass_, line) for line in sorted(shown, key=lambda line: line.place)}
    tokens = {cell.token for cells in lines.values() for cell in cells if cell.token is not None}
    labels = {token: subject.tokenizer.decode([token]) for token in tokens} if subject.tokenizer else {}
    title = f"Pass {number}: {pass_.kind}. Tokens fed: {pass_.tokens_computed}, pads: {pass_.pad_tokens}"
    if focus.cut_out:
        title += f" (only the columns of {name}, one of {len(pass_.lines)})"
    elif len(pass_.lines) > len(shown):
        title += f" ({len(shown)} of {len(pass_.lines)} rows)"
    mask_title = f"The full mask of {name}: which keys each of its fed tokens may look at."
    mask_title += f" Window: {pass_.window}." if pass_.window else ""
    fed = [column for column, cell in enumerate(lines[name]) if cell.fed]
    queries = {column for column in fed if lines[name][column].role != "pad"} or {fed[-1]}
    sheet = Sheet(title, lines, labels, KEY_TITLE, mask_title, name, queries, _full_mask(pass_, focus, lines[name]))
    if focus.has("cache_dropped"):
        sheet.key_title = "The keys that attention reads, and the attention_mask. Nothing comes from a cache"
    elif pass_.mask_width is not None and pass_.mask_width < pass_.columns:
        sheet.key_title = (
            "The keys that attention reads, and the attention_mask: 1 to use, 0 to hide, none if it is too short"
        )
    if not pass_.takes_positions:
        sheet.position_title += ": this model works them out itself"
    return sheet


def _cells(pass_: SeenPass, line: Line) -> list[Cell]:
    tables, strays = Tables.of(line), line.strays or {}
    past, ids = len(tables.mask) - len(tables.real), tables.ids(line)
    own = list(enumerate(line.text))  # they are dealt out to its columns from the right
    fed = [False] * past + [bool(real) for real in tables.real]
    roles = [strays.get(column, (None, ""))[1] for column in range(len(fed))]
    holds = [fed[c] or role in ("hidden", "surplus") or (tables.held[c] and not role) for c, role in enumerate(roles)]
    overwritten = len(own) - sum(map(bool, holds))  # its tokens that have no column any more
    cells = []
    for column in reversed(range(len(tables.mask))):
        (stray, role), is_fed = strays.get(column, (None, "")), fed[column]
        cell = Cell(None, "pad", cached=column < past)
        if own and holds[column]:
            index, token = own.pop()
            cell = Cell(token if token >= 0 else None, line.role(index), cached=not is_fed)
        elif own and role == "stale" and overwritten > 0:
            own.pop()
            overwritten -= 1
        if role in ("stale", "surplus"):
            cell = Cell(stray, "stale")
        cell.mask = "none" if pass_.mask_width is not None and column >= pass_.mask_width else str(tables.mask[column])
        wrong = {"key"} if cell.mask == "none" or (cell.role in ("pad", "stale")) == (cell.mask == "1") else set()
        if column >= past:
            position = int(tables.positions[column - past])
            cell.fed = Fed(ids[column - past], cell.role if is_fed else "pad", position)
            wrong |= {"position"} if is_fed and position != len(own) else set()
            wrong |= {"key"} if line.has("cache_dropped", "mask_hides_fed") else set()
            wrong |= {"token"} if line.has("right_padding", "wrong_cache") and column == len(tables.mask) - 1 else set()
        cell.wrong = frozenset(wrong if line.findings else ())
        cells.append(cell)
    return cells[::-1]


def _full_mask(
    pass_: SeenPass, line: Line, cells: list[Cell]
) -> Callable[[int], tuple[Sequence[bool], Sequence[bool]]]:
    tables, columns = Tables.of(line), torch.arange(len(cells))
    own = torch.tensor([cell.role not in ("pad", "stale") for cell in cells])
    ranks, past = own.cumsum(0) - 1, len(cells) - len(tables.real)

    def mask(query: int) -> tuple[Sequence[bool], Sequence[bool]]:
        visible = may_see(columns[[query]], columns, pass_.window)[0] & torch.tensor(tables.mask != 0)
        if len(tables.sight):
            bits = np.unpackbits(tables.sight.astype(np.uint8))
            visible = torch.tensor(bits[(query - past) * len(cells) :][: len(cells)] != 0)
        expected = may_see(ranks[[query]], ranks, pass_.window)[0] & own
        return visible.tolist(), ((visible != expected) & bool(line.findings)).tolist()

    return mask

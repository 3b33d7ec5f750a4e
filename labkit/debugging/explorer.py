"""The course's pass explorer, on the passes of a watched loop."""

from dataclasses import dataclass
from typing import Any

from labkit.debugging.follower import Follower
from labkit.debugging.picture import draw_seen
from labkit.debugging.problems import numbered, wording
from labkit.debugging.record import SeenPass
from labkit.plots.style import Picture
from labkit.widgets.explorer import PassExplorer


@dataclass(eq=False)
class Watched:
    """As much of a run as the explorer's controls ask for."""

    trace: list[SeenPass]
    texts: list[str]


class WatchExplorer(PassExplorer):
    """It opens on the first wrong pass. Rows are numbered as in each pass's own batch."""

    packed_masks = 1

    def __init__(self, follower: Follower, start: int) -> None:
        self.follower = follower
        watched: Any = Watched(follower.passes, [""] * max(len(pass_.lines) for pass_ in follower.passes))
        super().__init__(lambda: watched, start)

    def picture(self, subject: Any, number: int, row: int | None) -> tuple[Picture, str]:
        pass_ = self.follower.passes[number]
        rows: dict[str, list[int]] = {}
        for line in pass_.lines:
            for finding in line.findings:
                rows.setdefault(finding.name, []).append(line.place)
        first = {finding.name: finding for line in pass_.lines[::-1] for finding in line.findings}
        caption = [f"Wrong in {numbered('row', places)}: {wording(first[name])}." for name, places in rows.items()]
        caption += [f"Not checked: {reason}." for reason, passes in self.follower.doubts.items() if number in passes]
        if differing := [line.place for line in pass_.lines if line.difference]:
            caption.append(f"The logits of {numbered('row', differing)} differ from those of the row alone.")
        elif any(line.drift is not None for line in pass_.lines):
            caption.append("The logits of this pass are those of each row alone.")
        return draw_seen(self.follower.subject, pass_, number, row), "\n".join(caption)

"""A replay in a notebook's output, or as a file."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from labkit.errors import LabkitError, expect
from labkit.foundation.files import write_atomically
from labkit.foundation.results.run import Run
from labkit.foundation.results.storage import as_path
from labkit.plots.schedule import draw_timeline
from labkit.replay.element import element, script
from labkit.replay.export import export, first_part

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>Replay: {title}</title>
<body style="max-width: 1200px; margin: 0 auto; padding: 8px">
{body}
</body>
</html>
"""


class Replay:
    """One run, or two on one clock. `run.replay()` makes it."""

    def __init__(self, runs: Sequence[Run], names: Sequence[str] | None, start: int) -> None:
        expect("beside", runs[-1], Run)
        if not all(run.trace for run in runs):
            raise LabkitError("A run without passes cannot be replayed.")
        names = _names(runs) if names is None else names
        if not isinstance(names, list | tuple) or not len(names) == len(set(map(str, names))) == len(runs):
            raise LabkitError(f"names must be a list with a different name for each run, not {names!r:.80}.")
        self.parts = {str(name): first_part(run) for name, run in zip(names, runs, strict=True)}
        passes = len(self.parts[str(names[0])].trace)
        if not hasattr(start, "__index__") or not 0 <= start < passes:
            raise LabkitError(f"start must be the number of a pass, from 0 to {passes - 1}, not {start!r:.80}.")
        exported = [export(name, run, part) for run, (name, part) in zip(runs, self.parts.items(), strict=True)]
        self.data = {"runs": exported, "start": int(start)}

    def still(self) -> bytes:
        """A PNG, for where scripts do not run."""
        return draw_timeline(self.parts, in_seconds=True).png()

    def html(self) -> str:
        """For the body of any page. It needs nothing else."""
        return self._html(b64encode(self.still()).decode())

    def save(self, path: str | Path) -> None:
        """Write one HTML file. It holds the prompts and the replies."""
        path = as_path(path, "A replay", "run.html")
        page = PAGE.format(title=escape(" and ".join(self.parts)), body=self.html())
        write_atomically(path, page.encode(errors="replace"))

    def _html(self, png: str) -> str:
        image = f'<img alt="What each row does over time" style="max-width:100%" src="data:image/png;base64,{png}">'
        still = f"{image}<p><i>This replay plays where scripts may run. In a notebook, run its cell.</i></p>"
        return f"<div>{element(self.data, still)}<script>{script()}</script></div>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        png = b64encode(self.still()).decode()
        return {"text/html": self._html(png), "image/png": png, "text/plain": repr(self)}

    def __repr__(self) -> str:
        return "<Replay: show it in a notebook, or save it as an HTML file>"


def _names(runs: Sequence[Run]) -> list[str]:
    """Two runs are named after the first settings in which they differ."""
    if len(runs) == 1:
        return [runs[0].environment["model"]]
    first, second = ({name: run.environment.get(name) for name in ("model", "hardware")} | run.settings for run in runs)
    short = [name for name in first if name in second and list not in (type(first[name]), type(second[name]))]
    differing = [name for name in short if first[name] != second[name]][:2]
    words = [", ".join(f"{name}={each[name]!r:.30}" for name in differing) for each in (first, second)]
    return [f"{letter}: {text}" if text else letter for letter, text in zip("AB", words, strict=True)]

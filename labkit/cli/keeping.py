"""The finished rows of `labkit run` are kept, however the run ends and whatever became of their folder."""

import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from labkit.errors import LabkitError

STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stops:
    """A request to stop, from Ctrl-C, `kill` or a closed terminal, interrupts the run once and the writing never."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.writing = False

    @contextmanager
    def heard(self) -> Iterator[None]:
        listening = [number for number in STOPS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
        before = {number: signal.signal(number, self._stop) for number in listening}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _stop(self, number: int, frame: Any) -> None:
        first = self.received is None
        self.received = self.received or number
        if not self.writing and (first or number == signal.SIGINT):  # a person may have to insist
            raise KeyboardInterrupt


def keep(write: Callable[[Path], None], path: Path) -> bool:
    """Write to `path`, making its folder again if it is gone, or else to a temporary folder. True if to `path`."""
    with suppress(OSError):  # writing then says what is wrong
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        write(path)
        return True
    except LabkitError as error:
        rescue = Path(tempfile.mkdtemp(prefix="labkit-")) / path.name
        write(rescue)
        print(f"labkit: {error} The results are kept in {rescue}.", file=sys.stderr)
        return False

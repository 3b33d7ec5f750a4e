"""A click from the browser: once for a double click, and where the kernel's interrupt can reach it."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

DOUBLE_CLICK = 0.5  # seconds


class Clicks:
    """A busy kernel queues clicks, and hands them over when the work is done. So go by when each was sent."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action, self.deaf_until = action, 0.0

    def __call__(self, _: object) -> None:
        kernel = _kernel()
        header = kernel.get_parent().get("header", {}) if kernel else {}
        if header.get("msg_type") != "comm_msg":  # `button.click()`, from Python
            self.action()
            return
        date = header.get("date")  # by the browser's clock, which may not be ours: only differences count
        sent = date.timestamp() if isinstance(date, datetime) else time.time()
        if sent < self.deaf_until:
            return
        self.deaf_until, received = float("inf"), time.monotonic()
        if threading.current_thread() is threading.main_thread():
            self._act(sent, received)
        else:  # JupyterLab may send clicks to a subshell, which no interrupt reaches
            kernel.io_loop.add_callback(self._act, sent, received)

    def _act(self, sent: float, received: float) -> None:
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # an idle kernel ignores it
        try:
            self.action()
        finally:
            signal.signal(signal.SIGINT, handler)
            self.deaf_until = sent + max(time.monotonic() - received + 0.02, DOUBLE_CLICK)


def _kernel() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    kernel = getattr(shell, "kernel", None)
    return kernel if hasattr(kernel, "get_parent") else None

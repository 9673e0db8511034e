"""A progress bar for Jupyter that needs no widgets: one output, updated in place."""

import html
import sys
import time
from typing import Any

_SECONDS_BETWEEN_UPDATES = 0.25
_SECONDS_BEFORE_SHOWING = 1.0  # of a transient bar, so that quick calls leave no empty output


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel. IPython is never imported to find out."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class NotebookBar:
    def __init__(self, transient: bool) -> None:
        self._transient = transient
        self._output: Any = None
        self._done: float | None = None
        self._next = time.monotonic() + _SECONDS_BEFORE_SHOWING * transient

    def show(self, done: float, total: float | None, text: str, force: bool = False) -> None:
        """Updates are spaced out, except for a new status without progress, which announces a wait."""
        waits = done == self._done and self._output is not None
        self._done = done
        if force or waits or time.monotonic() >= self._next:
            self._next = time.monotonic() + _SECONDS_BETWEEN_UPDATES
            amount = f' value="{done}" max="{total}"' if total else ""
            self._display({"text/plain": text, "text/html": f"<progress{amount}></progress> {html.escape(text)}"})

    def close(self, done: float, total: float | None, text: str) -> None:
        if not self._transient:
            self.show(done, total, text, force=True)
        elif self._output is not None:
            self._display({"text/plain": ""})

    def _display(self, content: dict[str, Any]) -> None:
        from IPython.display import display

        if self._output is None:
            self._output = display(content, raw=True, display_id=True)
        else:
            self._output.update(content, raw=True)

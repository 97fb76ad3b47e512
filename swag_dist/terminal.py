"""What the user sees: a progress bar on a terminal, and plain lines elsewhere."""

import re
import textwrap
import time
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN_SECONDS = 30  # between the lines that say a long stage is still going


def _text(message: str, style: str = "") -> Text:
    """Names from users' files are shown, never obeyed as markup or escape codes."""
    return Text(_CONTROL.sub("?", message), style)


def _width(console: Console, indent: int = 0) -> int | None:
    return max(20, console.width - indent) if console.is_terminal else None


def _wrapped(message: str, width: int | None) -> str:
    """Lines end between words on a terminal. Paths stay whole, and so do the lines of a log."""
    if width is None:
        return message
    return "\n".join(
        textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False)
        for line in message.splitlines()
    )


class Terminal:
    """All that a command prints: messages, tables and a progress bar.

    Attributes:
        verbose: whether the user has asked for every detail.
    """

    def __init__(self) -> None:
        self.verbose = False
        self._console, self._errors = (
            Console(highlight=False),
            Console(stderr=True, highlight=False),
        )
        if not self._console.is_terminal:
            self._console.width = 200
        self._bar: Progress | None = None
        self._stage, self._due = "", 0.0

    def say(self, message: str, style: str = "") -> None:
        self._console.print(_text(message, style), soft_wrap=True)

    def explain(self, prose: str, style: str = "") -> None:
        self.say(_wrapped(prose, _width(self._console)), style)

    def labelled(self, label: str, text: str, style: str = "") -> None:
        """Print a text to the right of a label. On a terminal its lines end between words."""
        lines = _wrapped(text, _width(self._console, len(label))).splitlines()
        self.say(label + f"\n{' ' * len(label)}".join(lines), style)

    def warn(self, message: str) -> None:
        console = self._console if self._bar else self._errors
        console.print(
            _text(_wrapped(f"Warning: {message}", _width(console)), "yellow"), soft_wrap=True
        )

    def fail(self, message: str) -> None:
        self.end_progress()
        self._errors.print(_text(message, "red"), soft_wrap=True)

    @property
    def _is_terse(self) -> bool:
        """Whether it writes a log that should leave out minor steps."""
        return not (self.verbose or self._console.is_terminal)

    def step(self, message: str, *, is_minor: bool = False) -> None:
        """Print a line for logs. On a terminal the progress bar says the same, so nothing is printed.

        A minor one is printed only if the log has been silent for a while, or is verbose.
        """
        if is_minor and self._is_terse and time.monotonic() < self._due:
            return
        if not self._console.is_terminal:
            self._due = time.monotonic() + _PLAIN_SECONDS
            self.say(message)

    def progress(
        self,
        stage: str,
        done: int = 0,
        total: int | None = None,
        detail: str = "",
        *,
        is_minor: bool = False,
    ) -> None:
        """Show how far a stage is. A minor one gets no line in a log."""
        if is_minor and self._is_terse:
            return
        if self._is_terse and stage.startswith(("evaluating", "calibrating")):
            stage, total = "evaluating", None  # one line for all methods
        changed, self._stage = stage != self._stage, stage
        if not self._console.is_terminal:
            if changed or time.monotonic() > self._due:
                self.step(
                    f"{stage} ..." + (f" {done / total:.0%}" if total and not changed else "")
                )
            return
        if self._bar is None:
            self._bar = Progress(
                SpinnerColumn(),
                TextColumn("{task.description}", markup=False),
                BarColumn(16),
                TaskProgressColumn(),
                TextColumn("{task.fields[detail]}", markup=False),
                console=self._console,
                transient=True,
                refresh_per_second=4,
            )
            self._bar.start()
        if changed:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(stage, total=total, detail=detail)
        for task in self._bar.task_ids:
            self._bar.update(task, completed=done, total=total, detail=detail)

    def end_progress(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar, self._stage = None, ""

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]], bold: str = "") -> None:
        """Print a table. `bold` is the first cell of the row to stress."""
        self.end_progress()
        table = Table(box=box.SIMPLE_HEAD if self._console.is_terminal else None, pad_edge=False)
        for index, title in enumerate(header):
            table.add_column(_text(title), justify="right" if index else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(_text, row), style="bold" if row[0] == bold else None)
        self._console.print(table)

"""Follows a run's folder on behalf of the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.errors import SwagError
from swag_dist.service.workers.stalls import repeating
from swag_dist.terminal import Terminal


def _describe(row: dict[str, float], epochs: int) -> str:
    planned = f"/{epochs}" if row["epoch"] <= epochs else " (still improving)"
    text = f"epoch {row['epoch']}{planned}  loss {row['train_loss']:.4f}"
    if "validation_nll" in row:
        text += f"  validation nll {row['validation_nll']:.4f}"
    if "window_nll" in row:
        text += f"  held-out nll {row['window_nll']:.4f}"
    return text + (f"  collected {row['collections']}" if row["collections"] else "")


@contextmanager
def watching(
    run: RunFolder, epochs: int, terminal: Terminal, started: Callable[[], None], shown: int = 0
) -> Iterator[None]:
    """Show a run's progress in the terminal, for the length of this context.

    `started` is called once the workers report. The first `shown` epochs aren't printed.
    """
    warned = set[str]()
    shown = max(shown, len(read_if_present(run.history, [])))
    run.progress.delete()

    def look() -> None:
        nonlocal shown
        if (state := read_if_present(run.progress)) is None:
            return
        started()
        for message in (message for message in state["warnings"] if message not in warned):
            warned.add(message)
            terminal.warn(message)
        history = read_if_present(run.history, [])
        if state.get("stage") == "training" and history and not shown:
            terminal.progress("training")  # in a log, it stands above the first epoch
        has_windows = any("window_nll" in row for row in history)
        for row in history[shown:]:
            if "window_nll" in row or not has_windows:
                terminal.step(_describe(row, epochs), is_minor=has_windows)
        shown = max(shown, len(history))
        if "stage" in state:
            training = history and state["stage"] == "training"
            detail = _describe(history[-1], epochs) if training else ""
            terminal.progress(state["stage"], state["done"], state["total"], detail)

    try:
        with repeating(look, 0.5 if run.root.is_local else 2):
            yield
    finally:
        with suppress(SwagError):
            look()
        with suppress(SwagError):
            run.progress.delete()

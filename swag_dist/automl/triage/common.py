"""What the three commands share: reading an input block by block, and the page beside their file."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import pandas as pd

from swag_dist.core.store.location import Location
from swag_dist.errors import UsageError
from swag_dist.inference.evaluation.examples import shown
from swag_dist.inference.prediction.output import write_predictions
from swag_dist.inference.prediction.predictor import Predictor
from swag_dist.service.report.figures import panels, png
from swag_dist.service.report.page import render_page
from swag_dist.service.report.tables import DisplayTable
from swag_dist.training.data.datasets.kind import TorchData
from swag_dist.training.data.examples import COPIED, ROW, Examples, select
from swag_dist.training.data.options import InputOptions
from swag_dist.training.data.prefetch import read_ahead

Progress = Callable[[int], None]  # gets how many examples are done
SHOWN = 24  # examples on a page


def open_predictor(run: Any) -> Predictor:
    """Open a run that `select` and `monitor` can work with, or check a `Predictor` that is open already."""
    predictor = run if isinstance(run, Predictor) else Predictor(run)
    if predictor.spec.vocabulary:
        raise UsageError("This works for tables, texts and images, and not for a language model.")
    if isinstance(predictor.spec, TorchData):
        raise UsageError(
            "This needs a run on packed data, and this one was trained on a torch Dataset."
        )
    return predictor


def predicted(
    predictor: Predictor, inputs: Any, options: InputOptions, progress: Progress | None
) -> Iterator[tuple[Examples, pd.DataFrame]]:
    """Each block as it was read, and its predictions without the columns that were copied."""
    for block in read_ahead(predictor.blocks(inputs, options)):
        described = {
            name: values
            for name, values in block.items()
            if not name.startswith(COPIED) or name == f"{COPIED}file"
        }
        yield block, predictor.predict_block(described)
        if progress:
            progress(int(block[ROW][-1]))


def shown_row(predictor: Predictor, block: Examples, index: int) -> dict[str, Any]:
    """Describe an example for a page, with its `row` in the input, from 0."""
    return shown(predictor.spec, select(block, [index])) | {"row": int(block[ROW][index]) - 1}


class Page:
    """The page of a `command` beside its file, `out`. It replaces only an earlier page of that command.

    It also notes the file's checksum, by which it is known whether a person has worked in that since.
    """

    def __init__(self, out: Location, command: str) -> None:
        self._out, self._command = out, f"swag-dist {command}"
        self.file = out.parent / f"{PurePosixPath(out.name).stem}.html"
        if self.file.size() and not self._has(self._command):
            raise UsageError(
                f"{self.file} exists, and would be replaced by this command's page. Name another --out."
            )

    def _has(self, mark: str) -> bool:
        return self.file.exists() and f'content="{mark}'.encode() in self.file.stream(
            lambda opened: opened.read(1024)
        )

    def _mark(self, file: Location) -> str:
        return f"{self._command} {hashlib.sha256(file.read_bytes()).hexdigest()}"

    def check_untouched(self) -> None:
        """Raise unless the file is missing, or just as this command left it."""
        if self._out.size() and not self._has(self._mark(self._out)):
            raise UsageError(
                f"{self._out} exists, and isn't as {self._command} left it. Any labels or notes in it would be "
                "lost, so name another --out."
            )

    def write(
        self,
        tables: Mapping[str, DisplayTable],
        pictures: Iterable[tuple[str, bytes]],
        rows: pd.DataFrame | None = None,
        **fields: Any,
    ) -> None:
        """Write the page and the file's `rows`. Without those, the file must have been written.

        A file never stands without its page, so that after a full disk or a kill the command can run again.
        """
        if rows is None:
            self.file.write_bytes(
                render_page(tables, pictures, mark=self._mark(self._out), **fields)
            )
            return
        with tempfile.TemporaryDirectory(prefix="swag-dist-") as folder:
            write_predictions([rows], staged := Location(folder) / self._out.name)
            page = render_page(tables, pictures, mark=self._mark(staged), **fields)
            self.check_untouched()  # as it may have been filled in meanwhile
            self._out.delete()
            self.file.write_bytes(page)
            staged.copy_to(self._out, durable=True)


def histogram(counts: Any, edges: Any, label: str, limit: float | None = None) -> bytes:
    """Draw a histogram of all examples' scores, with a line at the `limit`."""
    figure, (axis,) = panels(1)
    figure.set_size_inches(7, 3)
    axis.stairs(counts, edges, fill=True)
    axis.set(xlabel=label, ylabel="examples", yscale="symlog")
    if limit is not None:
        axis.axvline(limit, color="C1")
    return png(figure)

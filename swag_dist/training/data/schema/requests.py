"""`RequestSchema`: how a served model is sent its inputs."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swag_dist.errors import UsageError
from swag_dist.training.data.schema.inputs import Field, Inputs


class Served(NamedTuple):
    """One input of a request to a served model."""

    name: str | None  # None for a lone array
    dtype: str  # NumPy's, or `binary` for a file
    shape: tuple[int, ...] = ()  # with −1 for any length


class RequestSchema(Inputs):
    """The form of a request. By default it has the named arrays, or a text for each column."""

    def signature(self) -> list[Served]:
        """The inputs of a request. With none, any request goes to `read_memory` unchecked."""
        return []

    def from_request(self, inputs: Any) -> Any:
        """Turn a request into what `read_memory` takes."""
        return inputs

    @property
    def takes_image_files(self) -> bool:
        return False

    def request_fields(self) -> dict[str, Field]:
        """The arrays in each row that `serve` is sent."""
        return self.inputs

    def row_schema(self) -> dict[str, dict[str, Any]]:
        """The JSON schema of each field of a row that `serve` is sent."""
        if self.input_names:
            return {name: {"type": ["string"], "description": "text"} for name in self.input_names}
        return {
            name: {
                "type": ["array" if field.shape else "number"],
                "description": f"{field.dtype} of shape {field.shape}",
            }
            for name, field in self.request_fields().items()
        }

    def example_row(self) -> dict[str, Any]:
        """Make up a row that `serve` would accept."""
        if self.input_names:
            return dict.fromkeys(self.input_names, "Some text.")
        return {
            name: np.ones(field.shape, field.dtype).tolist()
            for name, field in self.request_fields().items()
        }

    def from_rows(self, rows: list[dict[str, Any]]) -> Any:
        """Turn the rows of a request into what `read_memory` takes."""
        if self.input_names:
            return rows
        arrays = {}
        for name, field in self.request_fields().items():
            values: list[NDArray[Any]] = []
            for index, row in enumerate(rows):
                try:
                    values.append(np.asarray(row[name]))
                    fits = values[-1].dtype.kind in "biuf" and values[-1].shape == values[0].shape
                except (KeyError, ValueError):
                    fits = False
                if not fits:
                    raise UsageError(
                        f"Row {index}: {name!r} should hold numbers of the shape {field.shape}."
                    )
            arrays[name] = np.stack(values)
        return arrays

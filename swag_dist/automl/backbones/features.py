"""What a frozen backbone makes of images or texts. A run derives it, so it is never packed or read."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import SerializeAsAny, field_validator

from swag_dist.training.data.examples import Examples
from swag_dist.training.data.kinds import read_spec
from swag_dist.training.data.options import InputOptions, ProgressCallback, SourceOptions
from swag_dist.training.data.schema.inputs import Category, Field
from swag_dist.training.data.schema.target import Target
from swag_dist.training.data.spec import Source, Spec


class Features(Spec):
    """The kind of data that a frozen backbone produces.

    `x` holds the inputs from a table's other columns, if there are any, and then the backbone's.
    """

    title = "a backbone's features"

    kind: str = "features"
    made_from: SerializeAsAny[Spec]  # with its `backbone`

    @field_validator("made_from", mode="before")
    @classmethod
    def _of_its_kind(cls, stored: Any) -> Any:
        return read_spec(stored) if isinstance(stored, dict) else stored

    @classmethod
    def of(cls, raw: Spec) -> Self:
        assert raw.backbone is not None
        others = raw.table_inputs
        return cls(
            **{name: getattr(raw, name) for name in Target.model_fields},
            inputs={"x": Field(dtype="float32", shape=[others + raw.backbone.width])},
            mean=[0.0] * others + raw.backbone.mean,
            std=[1.0] * others + raw.backbone.std,
            made_from=raw,
        )

    @property
    def raw(self) -> Spec:
        return self.made_from

    @classmethod
    def recognises(cls, path: Path, options: SourceOptions) -> bool:
        return False

    @classmethod
    def source(cls, path: Path, options: SourceOptions, progress: ProgressCallback) -> Source:
        raise NotImplementedError

    def read_path(self, path: Path, options: InputOptions) -> Iterator[Examples]:
        raise NotImplementedError

    def read_memory(self, inputs: Any, options: InputOptions) -> Iterator[Examples]:
        raise NotImplementedError

    @property
    def meaning(self) -> list[Any]:
        return self.raw.meaning

    @property
    def time_column(self) -> str | None:
        return self.raw.time_column

    def quantiles(self) -> Mapping[int, Sequence[float]]:
        return self.raw.quantiles()

    def categories(self) -> list[Category]:
        return self.raw.categories()

    def time_inputs(self) -> list[int]:
        return self.raw.time_inputs()

    def column_inputs(self) -> dict[str, list[int]]:
        return self.raw.column_inputs()

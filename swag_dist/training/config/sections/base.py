"""The base class of the sections, and the types that they share."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from swag_dist.errors import suggest

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

_IMPORT_PATH = re.compile(r"(?!pipe:)[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")


def is_import_path(text: object) -> bool:
    """Whether it names a Python object, as `package.module:name`."""
    return isinstance(text, str) and bool(_IMPORT_PATH.fullmatch(text))


def built_in_or_imported(*names: str) -> AfterValidator:
    """Make the check for a key that takes one of these names, or else an import path."""

    def check(value: str) -> str:
        if value not in names and not is_import_path(value):
            choices = "".join(f"{name}, " for name in names)
            raise ValueError(
                f"it should be {choices}{'or ' * bool(names)}module:name.{suggest(value, names)}"
            )
        return value

    return AfterValidator(check)


ImportPath = Annotated[str, built_in_or_imported()]


class Section(BaseModel):
    """A part of the config. The text under each key becomes its description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def check_rank(rank: int | None) -> int | None:
    """Refuse a rank of 1, for which the covariance is undefined."""
    if rank == 1:
        raise ValueError("use 0 (SWAG-Diagonal) or at least 2, as the covariance divides by K − 1")
    return rank

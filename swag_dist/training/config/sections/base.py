"""The base class of the sections, and the types that they share."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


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

"""Makes a DataFrame of columns without pandas' checks, which cost more than predicting one row."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api.internals import create_dataframe_from_blocks

_TEXT = pd.StringDtype("pyarrow", na_value=np.nan)


@lru_cache(maxsize=64)
def _header(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def frame_of(columns: Mapping[str, NDArray[Any]]) -> pd.DataFrame:
    """The same as `pd.DataFrame(columns)`, for arrays of one length."""
    arrays = list(columns.values())
    numeric: dict[np.dtype[Any], list[int]] = {}
    blocks = []
    for position, values in enumerate(arrays):
        if values.dtype.kind in "biuf":
            numeric.setdefault(values.dtype, []).append(position)
        elif pd.api.types.infer_dtype(values, skipna=False) == "string":
            text = pd.arrays.ArrowStringArray(pa.array(values, pa.large_string()), dtype=_TEXT)
            blocks.append((text, np.array([position])))
        else:
            return pd.DataFrame(columns)
    for positions in numeric.values():
        blocks.append((np.array([arrays[position] for position in positions]), np.array(positions)))
    header = _header(tuple(columns)).view()  # a user may give this frame's header a name
    return create_dataframe_from_blocks(blocks, pd.RangeIndex(len(arrays[0])), header)

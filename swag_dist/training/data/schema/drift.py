"""`DriftSchema`: the bins in which `monitor` counts a kind's values."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from swag_dist.training.data.examples import Examples
from swag_dist.training.data.schema.inputs import Inputs


class Histogram(NamedTuple):
    """The bins in which a column's values are counted."""

    name: str
    labels: list[str]
    is_ordered: bool  # then the first bin is below the training range, and the last two above it and missing values


class DriftSchema(Inputs):
    """The histograms that are compared with those of training. By default there are none."""

    def histograms(self) -> list[Histogram]:
        """The bins of each column that can drift, which dates can't."""
        return []

    def bins(self, examples: Examples) -> list[NDArray[np.intp]]:
        """For each of the `histograms`, each example's bin."""
        return []

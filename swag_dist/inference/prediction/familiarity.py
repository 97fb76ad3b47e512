"""A stored run's `unfamiliarity` of new examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swag_dist.core.store.predictor import FamiliarityRecord
from swag_dist.core.store.tensors import read_tensors
from swag_dist.inference.calibration.unfamiliarity import Ranking, Reference
from swag_dist.inference.ensembles.features import (
    input_features,
    predict_with_features,
    scores_of,
    with_width,
)
from swag_dist.inference.ensembles.scorer import Scorer
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.training.data.batch import Batch, chosen_rows


class Familiarity:
    """Computes a stored run's `unfamiliarity` of new examples. It holds a network of its own, if the scores need
    one.
    """

    def __init__(self, run: StoredModel, record: FamiliarityRecord) -> None:
        tensors = {
            name: tensor.clone() for name, tensor in read_tensors(run.files, record.file).items()
        }
        self._ranking = Ranking(tensors.pop("held_out"), record.weights)
        self._reference, self._scorer, self._model = Reference(**tensors), Scorer(run.task), None
        self.record = record
        if record.network:
            self._model = run.new_model()
            run.open(record.network, self._model).load([0], refresh=None)

    def __call__(self, batches: Sequence[Batch]) -> tuple[Tensor, Tensor | None]:
        """The unfamiliarity (n,), and the statistics (n, m) of that network."""
        scores, predicted = [], []
        for batch in batches:
            if self._model is None:
                statistics, features = None, input_features(self._scorer, batch)
            else:
                statistics, found = predict_with_features(self._scorer, self._model, batch)
                features = with_width(found, len(statistics), self._reference.width)
                predicted.append(statistics)
            scores.append(scores_of(self._scorer, self._reference, features, statistics))
        shares = self._ranking.unfamiliarity(torch.cat(scores))
        return shares, torch.cat(predicted) if predicted else None

    def columns_to_blame(self, batches: Sequence[Batch], chosen: Tensor) -> NDArray[Any]:
        """For the examples that the mask marks, the column of a table that fits the others least. Else nothing."""
        names, columns = np.full(len(chosen), "", object), self._scorer.task.spec.column_inputs()
        if (
            chosen.any()
            and self._model is None
            and sum(map(len, columns.values())) == self._reference.width
        ):
            features = torch.cat(
                [input_features(self._scorer, batch) for batch in chosen_rows(batches, chosen)]
            )
            oddest = self._reference.oddest(features, list(columns.values()))
            names[chosen.numpy()] = np.array(list(columns), object)[oddest.numpy()]
        return names

"""A stored run's `unfamiliarity` of new examples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from swag_dist.calibration.unfamiliarity import Ranking, Reference
from swag_dist.data.batch import Batch
from swag_dist.ensembles.features import (
    input_features,
    predict_with_features,
    scores_of,
    with_width,
)
from swag_dist.ensembles.scorer import Scorer
from swag_dist.prediction.stored_model import StoredModel
from swag_dist.store.predictor import FamiliarityRecord
from swag_dist.store.tensors import read_tensors


class Familiarity:
    """It holds a network of its own, if the scores need one."""

    def __init__(self, run: StoredModel, record: FamiliarityRecord) -> None:
        tensors = {name: own.clone() for name, own in read_tensors(run.files, record.file).items()}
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

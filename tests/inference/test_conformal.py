import numpy as np
import pytest
import torch
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

from swag_dist.inference.conformal import Conformal, conformal_scores, conformal_threshold
from tests.support.tasks import CLASSIFY, labelled


class Given(ClassifierMixin, BaseEstimator):
    """A fitted classifier whose inputs are its probabilities."""

    def fit(self, x, y):
        self.classes_ = np.arange(4)
        return self

    def predict_proba(self, x):
        return x

    def predict(self, x):
        return x.argmax(1)


def fitted(kind, averaged, y, uniform=None):
    uniform = (
        torch.rand(len(y), generator=torch.Generator().manual_seed(0))
        if uniform is None
        else uniform
    )
    return Conformal.fit(
        kind, 0.9, CLASSIFY, conformal_scores(kind, CLASSIFY, averaged, y, uniform), y
    )


def mapie_sets(score, held_out, y, new):
    mapie = SplitConformalClassifier(Given().fit(None, None), 0.9, score, random_state=0)
    mapie.conformalize(held_out[:, :-1].numpy(), y.numpy())
    return torch.from_numpy(mapie.predict_set(new[:, :-1].numpy())[1][:, :, 0])


def differing(ours, theirs):
    """MAPIE interpolates its quantile upwards, which can move it by one held-out score."""
    assert not (ours & ~theirs).any()
    return (ours != theirs).any(1).double().mean()


def test_adaptive_sets_are_mapie_s():
    (logits, y), new = labelled(3000), CLASSIFY.statistics(labelled(2000, 1)[0])
    averaged, uniform = CLASSIFY.statistics(logits), np.random.RandomState(0).uniform(size=3000)
    ours = fitted("adaptive", averaged, y, torch.from_numpy(uniform)).class_sets(new)
    assert differing(ours, mapie_sets("aps", averaged, y, new)) < 0.005
    assert ours.sum(1).min() == 1 and ours.sum(1).max() == 4


@pytest.mark.filterwarnings("ignore")  # MAPIE is given one class at a time
def test_per_class_sets_are_mapie_s_on_each_class_alone():
    (logits, y), new = labelled(8000), CLASSIFY.statistics(labelled(2000, 1)[0])
    averaged = CLASSIFY.statistics(logits)
    theirs = [mapie_sets("lac", averaged[y == c], y[y == c], new)[:, c] for c in range(4)]
    assert (
        differing(fitted("per_class", averaged, y).class_sets(new), torch.stack(theirs, 1)) < 0.01
    )


def test_the_threshold_reaches_its_level_even_from_few_examples():
    logits, y = labelled(40_000)
    scores = CLASSIFY.nonconformity(CLASSIFY.statistics(3 * logits), y).view(-1, 20)
    covered = [
        (scores[i - 1] <= conformal_threshold(row, 0.9)).double() for i, row in enumerate(scores)
    ]
    coverage = torch.cat(covered).mean()
    assert coverage == pytest.approx(19 / 21, abs=0.006) and coverage >= 0.9


def test_only_per_class_sets_cover_a_rare_class():
    rare = torch.tensor([0, 0, 0, -4.0])
    (logits, y), (new, new_y) = labelled(30_000, 0, rare), labelled(60_000, 1, rare)
    coverage = {
        kind: fitted(kind, CLASSIFY.statistics(logits), y)
        .assess(CLASSIFY, CLASSIFY.statistics(new), new_y)["covered"]
        .double()
        for kind in ("marginal", "per_class", "adaptive")
    }
    assert all(covered.mean() > 0.89 for covered in coverage.values())
    assert (
        coverage["marginal"][new_y == 3].mean()
        < 0.5
        < 0.86
        < coverage["per_class"][new_y == 3].mean()
    )


def test_a_class_too_rare_for_a_threshold_is_in_every_set():
    logits, y = labelled(100, 0, torch.tensor([0, 0, 0, -5.0]))
    averaged = CLASSIFY.statistics(100 * logits)
    assert fitted("per_class", averaged, y).class_sets(averaged)[:, 3].all()

import numpy as np
import pytest
import torch
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

from swag_dist.inference.calibration.conformal import (
    Conformal,
    conformal_scores,
    conformal_threshold,
    kind_for,
)
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.tasks.classification import Classification
from swag_dist.training.tasks.multilabel import Multilabel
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


def test_classes_too_rare_for_a_threshold_share_one():
    task = Classification(Arrays(inputs={}, classes=list("abcd")))
    labels = torch.tensor([0] * 19 + [1] * 5 + [2] * 4)
    scores = torch.cat([torch.arange(1, 20) / 100, torch.arange(51, 60) / 100]).double()
    assert Conformal.fit("classes", 0.9, task, scores, labels).thresholds == pytest.approx(
        [0.18, *[0.59] * 3]
    )
    # Those that fitted the temperature count only for a class that has too few others.
    for spare, first in ((10, 0.19), (11, 0.18)):
        assert Conformal.fit("classes", 0.9, task, scores, labels, spare).thresholds[
            0
        ] == pytest.approx(first)
    assert Conformal.fit("classes", 0.9, task, scores[:-1], labels[:-1]).thresholds[1:] == [1, 1, 1]
    unsure = torch.tensor([[0.3, 0.25, 0.25, 0.2, 0]])
    assert Conformal("classes", [0.1] * 4).class_sets(unsure).tolist() == [
        [True, False, False, False]
    ]


def test_a_rare_label_is_covered_too():
    task, generator = (
        Multilabel(Arrays(inputs={}, labels=["a", "b"])),
        torch.Generator(),
    )
    chances = torch.rand(8000, 3, generator=generator.manual_seed(0)).double() * torch.tensor(
        [1, 0.06, 0]
    )
    truth = torch.bernoulli(chances[:, :2], generator=generator)
    scores = conformal_scores(kind := kind_for("auto", task), task, chances, truth, torch.empty(0))
    conformal = Conformal.fit(kind, 0.9, task, scores[:4000], torch.empty(0))
    assert conformal.class_sets(chances)[4000:, 1][truth[4000:, 1] == 1].double().mean() > 0.8
    assert conformal.assess(task, chances, truth)["covered"][4000:].double().mean() > 0.89

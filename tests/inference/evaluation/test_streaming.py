"""Evaluation under a memory budget, and after an interruption."""

import shutil

import pytest

from swag_dist.errors import UsageError
from swag_dist.inference.ensembles import splits
from swag_dist.inference.ensembles.scorer import Scorer
from swag_dist.inference.evaluation import evaluate
from swag_dist.service.jobs.plan import make_plan
from swag_dist.training.config.load import change, flatten
from swag_dist.training.sources import open_data
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, complete, small

EVERYTHING = CNN | {
    "data.classes": [0, 1],
    "evaluate.shift": [0.5, "noise"],
    "evaluate.conformal": "adaptive",
}


def figures(results):
    flat = flatten(
        {key: value for key, value in results.items() if key not in ("settings", "losses")}
    )
    return {k: v for k, v in flat.items() if isinstance(v, int | float) and "seconds" not in k}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.long
def test_small_blocks_give_the_results_of_one_block(images, tmp_path, ranks):
    whole = complete(config := small(images, tmp_path, EVERYTHING))
    blocked = on_ranks(ranks, complete, change(config, {"evaluate.memory_mb": 0.01}), False)[0]
    assert whole["ood"] and figures(blocked) == pytest.approx(figures(whole), abs=1e-4)


def test_no_average_is_larger_than_the_budget_or_the_sample(images, tmp_path, monkeypatch):
    whole, sizes, average = complete(config := small(images, tmp_path)), [], Scorer.average

    def spy(*arguments):
        sizes.append(sum(map(len, averages := average(*arguments))))
        return averages

    monkeypatch.setattr(Scorer, "average", spy)
    monkeypatch.setattr(splits, "SAMPLE_VALUES", 4 * 200)  # 200 examples of 3 classes
    sampled = complete(change(config, {"evaluate.memory_mb": 0.025}), trains=False)
    assert set(sizes) == {200, 102, 1000 % 102, 301 % 102}
    assert sampled["test"]["swag"] == pytest.approx(whole["test"]["swag"])
    assert sampled["conformal"]["swag"] == pytest.approx(whole["conformal"]["swag"])
    calibrated = [results["test"]["swag_calibrated"]["nll"] for results in (sampled, whole)]
    assert calibrated[0] != calibrated[1] and abs(calibrated[0] - calibrated[1]) < 0.05


class Lost(BaseException):
    pass


@pytest.mark.parametrize("between", ["nothing", "other settings", "a damaged file"])
def test_a_restart_repeats_only_what_is_not_there(images, tmp_path, monkeypatch, between):
    config, done, real = small(images, tmp_path / "a", CNN), [], evaluate.evaluate_method

    def watched(context, method):
        done.append(method.name)
        if done.count("swag") == 1 and method.name == "swag":
            raise Lost
        real(context, method)

    with monkeypatch.context() as patch:
        patch.setattr(evaluate, "evaluate_method", watched)
        with pytest.raises(Lost):
            complete(config)
        first = done.copy()
        if between == "other settings":
            config = change(config, {"evaluate.num_samples": 4})
        elif between == "a damaged file":
            (tmp_path / "a/run/pending/methods/swa.arrow").write_bytes(b"")
        resumed = complete(config)
    repeated = {"nothing": [], "other settings": first[:-1], "a damaged file": ["swa"]}[between]
    assert done[len(first) : done.index("swag", len(first))] == repeated
    shutil.rmtree(tmp_path / "a")
    assert figures(resumed) == figures(complete(config))


def test_the_check_before_training_covers_evaluation(images, tmp_path):
    config = small(images, tmp_path)
    with pytest.raises(UsageError, match=r"Evaluation needs .* Lower evaluate\.memory_mb"):
        make_plan(config, open_data(config)).check_memory(1, 1e6, "here")
    lower = change(config, {"evaluate.memory_mb": 0.5})
    make_plan(lower, open_data(config)).check_memory(1, 1e6, "here")

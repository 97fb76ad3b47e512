import json
import sys

import numpy as np
import pytest

from swag_dist import Predictor
from swag_dist.inference.evaluation.verdict import CorruptedLosses, verdict
from swag_dist.training.config.load import change, config_text
from swag_dist.training.config.stored import folder_of
from tests.support.runs import command, image_arrays, results_of, small

DARKER = "def darker(images, strength):\n    return images * {} ** (3 * strength)\n"


@pytest.fixture
def config(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return small(images, tmp_path / "runs", {"evaluate.shift": None})


def train(config):
    with open("job.yaml", "w") as file:
        file.write(config_text(config))
    command("train", "job.yaml", "--no-ray")
    return folder_of(config).root.uri


def test_a_job_on_images_reports_corrupted_inputs_beside_clean_ones(config, capsys, with_figures):
    results = results_of(run := train(config))
    verdict, corrupted = results["verdict"], results["corrupted"]
    ours, theirs = (
        corrupted[name] for name in (results["default_method"], verdict["cheap_baseline"])
    )
    assert verdict["corrupted"]["gain"] == pytest.approx(theirs["all"]["nll"] - ours["all"]["nll"])
    for parts in (ours["by_strength"], ours["by_corruption"].values()):
        for metric in ("nll", "accuracy", "coverage"):
            assert np.mean([part[metric] for part in parts]) == pytest.approx(ours["all"][metric])
    assert ours["by_strength"][0]["nll"] < ours["by_strength"][2]["nll"]
    assert "On corrupted inputs it is" in " ".join(capsys.readouterr().out.split())
    page = folder_of(config).report.read_bytes().decode()
    assert page.index("Conformal coverage is promised only") < page.index("<details>")
    assert (folder_of(config).figures / "corrupted.png").exists() and Predictor(run)


def test_a_later_evaluation_takes_a_function_as_it_is_now_and_scores_what_predict_gives(
    config, tmp_path
):
    run, (x, y) = train(config), image_arrays(301, 1)
    for number, factor in enumerate((1, 0.0), 1):
        (tmp_path / "weather.py").write_text(DARKER.format(factor))
        sys.modules.pop("weather", None)
        command(
            "evaluate",
            run,
            "evaluate.shift=[weather:darker]",
            "evaluate.shift_examples=301",
            "--no-ray",
        )
        results = results_of(f"{run}/evaluations/{number}")
        assert results["fitted"]["swag_calibrated"]["temperature_slope"] > 0
        chances = (
            Predictor(run).predict((x * factor).astype("u1")).filter(like="probability_").to_numpy()
        )
        nll = -np.log(chances[np.arange(301), y]).mean()
        assert results["corrupted"]["swag_calibrated"]["all"]["nll"] == pytest.approx(nll, abs=1e-5)


def test_a_run_that_finished_without_corruptions_is_still_this_config_s(config, capsys):
    run = train(change(config, {"evaluate.shift": []}))
    before = json.dumps(results_of(run))
    train(config)
    assert "has already finished" in " ".join(capsys.readouterr().out.split())
    assert json.dumps(results_of(run)) == before and not results_of(run)["corrupted"]


def test_an_image_s_versions_count_once_in_the_interval():
    gains, clean = (
        np.random.default_rng(0).normal(0.1, 1, 400),
        {"swag": np.ones(50), "swa": np.ones(50)},
    )
    corrupted = CorruptedLosses(
        {"swag": np.zeros(1200), "swa": np.tile(gains, 3)}, np.tile(np.arange(400), 3)
    )
    low, high = verdict(
        clean, {}, default="swag", cheap=["swa"], split="test", corrupted=corrupted
    ).corrupted.interval
    assert high - low == pytest.approx(2 * 1.96 * gains.std() / 20, rel=0.1)

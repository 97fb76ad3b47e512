"""`unfamiliarity` from a run to its predictions, for tables, networks of images and `calibrate`."""

import numpy as np
import pandas as pd
import pytest
import torch

from swag_dist import SWAG, Predictor, calibrate
from swag_dist.training.config.load import change
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, command, complete, image_arrays, results_of, small


def people(count, seed):
    generator = np.random.default_rng(seed)
    age, day = generator.uniform(20, 65, count), generator.integers(1000, size=count)
    years = (age - 19) * generator.uniform(0.8, 1, count)
    table = pd.DataFrame({"age": age, "years": years, "height": generator.normal(172, 9, count)})
    table["date"] = np.datetime64("2020-01-01") + day
    return table.assign(
        town=generator.choice(["a", "b"], count), senior=years + generator.normal(0, 2, count) > 20
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("people")
    people(800, 0).to_csv(folder / "t.csv", index=False)
    settings = [
        "train.epochs=6",
        "evaluate.num_samples=5",
        "baselines.boosting=false",
        "tracking.enabled=false",
    ]
    command("fit", folder / "t.csv", "--target", "senior", f"run.storage={folder}", *settings)
    return folder / "t"


@pytest.mark.automl
def test_about_one_ordinary_row_in_a_hundred_is_marked_also_years_later(run):
    new = people(4000, 1)
    for table in (new, new.assign(date=new.date + pd.Timedelta(days=3000))):
        frame = Predictor(run).predict(table)
        assert 0.003 < frame.unfamiliar.mean() < 0.025
        assert frame.unfamiliarity.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.automl
def test_an_impossible_mix_of_ordinary_values_and_an_unseen_row_are_marked_for_review(run):
    rows = people(4, 1).assign(
        age=[22, 60, 60, 60], years=38, height=[172, 172, 1.72, 172], town=list("aaaz")
    )
    frames = [
        Predictor(run, method=method).predict(rows, max_error=0.2) for method in (None, "swa")
    ]
    assert frames[0].unseen.tolist() == [False, False, True, True]
    assert frames[0].unfamiliar.tolist() == frames[0].review.tolist() == [True, False, True, True]
    assert frames[0].unfamiliarity.tolist() == frames[1].unfamiliarity.tolist()


@pytest.mark.automl
def test_the_report_shows_the_least_familiar_and_predict_counts_them(run, tmp_path, capsys):
    least = results_of(run)["unfamiliar"]["examples"][0]
    row = people(800, 0).iloc[least["row"]]
    assert (
        f"height {row.height:g}" in least["text"]
        and least["text"] in (run / "report.html").read_text()
    )
    people(50, 1).assign(age=21, years=40).to_csv(tmp_path / "odd.csv", index=False)
    command("predict", run, tmp_path / "odd.csv", "--out", tmp_path / "p.csv")
    assert "50 of them (100.0%) are marked `unfamiliar`" in capsys.readouterr().out


@pytest.mark.automl
def test_it_outlives_a_new_calibration(run, tmp_path):
    people(200, 2).to_csv(tmp_path / "new.csv", index=False)
    command("evaluate", run, "--data", tmp_path / "new.csv", "--recalibrate")
    before, after = (
        Predictor(folder).predict(people(20, 3)) for folder in (run, run / "evaluations/1")
    )
    assert before.unfamiliarity.tolist() == after.unfamiliarity.tolist()


def test_a_network_s_features_serve_every_method_on_any_ranks(images, tmp_path):
    config = small(images, tmp_path, CNN | {"evaluate.max_passes": 2})
    results = complete(config)
    on_two = on_ranks(2, complete, config, False)[0]
    assert on_two["unfamiliar"]["share"] == results["unfamiliar"]["share"] < 0.04
    assert results["unfamiliar"]["examples"][0]["image"]
    odd = np.random.default_rng(0).choice([0, 255], (60, 6, 6)).astype(np.uint8)
    inputs = np.concatenate([image_arrays(300, 5)[0], odd])
    frames = {
        method: Predictor(tmp_path / "run", method=method).predict(inputs)
        for method in ("swag", "swa", "swag_cascade")
    }
    assert (
        frames["swag"].unfamiliar[:300].mean() < 0.04
        and frames["swag"].unfamiliarity[300:].median() > 0.9
    )
    assert frames["swag"].unfamiliarity.equals(frames["swa"].unfamiliarity)
    cascade = frames["swag_cascade"]
    assert (cascade.model_uncertainty[cascade.unfamiliar] > 0).all() and cascade.unfamiliar.any()
    complete(change(config, {"evaluate.familiar_level": None}), trains=False)
    assert "unfamiliar" not in Predictor(tmp_path / "run").predict(odd)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_calibrate_fits_it_on_the_validation_batches(tmp_path, shape):
    torch.manual_seed(0)
    layers = [torch.nn.Flatten(), torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2)]
    swag = SWAG(model := torch.nn.Sequential(*layers))
    for _ in range(3):
        model[3].weight.data += 0.01 * torch.randn(2, 32)
        swag.collect()
    x = torch.randn(2600, *shape)
    validation = [(part, (part.flatten(1)[:, 0] > 0).long()) for part in x[:600].split(100)]
    calibrate(model, swag.posterior(), validation=validation, out=tmp_path, num_samples=3)
    predictor = Predictor(tmp_path, model=model)
    assert 0.002 < predictor.predict(x[600:]).unfamiliar.mean() < 0.03
    assert predictor.predict(x[600:] + 30).unfamiliarity.min() > 0.9

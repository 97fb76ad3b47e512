import json

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from scipy import stats

from swag_dist import Predictor, SwagError, monitor
from swag_dist.automl.triage.drift import Sample, compare
from swag_dist.cli.main import app
from swag_dist.training.data.schema.drift import Histogram
from tests.automl.triage.conftest import fit, loans
from tests.support.runs import results_of


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor(run)


def test_later_data_of_the_same_kind_has_no_drift_and_a_true_estimate(predictor):
    new = loans(1500, 3)
    found = monitor(predictor, new.drop(columns="repaid"), time="day")
    low, high = found["estimated"]["interval"]
    assert not found["drift"] and "day" not in [column["name"] for column in found["columns"]]
    assert low < (predictor.predict(new)["label"] == new["repaid"]).mean() < high < low + 0.12
    assert "can't see a change in how the inputs relate" in found["sentence"]
    assert (
        sum(period["examples"] for period in found["periods"]) == 1500
        and found["periods"][0]["period"] == "2025-04"
    )


@pytest.mark.parametrize(
    ("change", "first", "withheld"),
    [
        (lambda rows: rows.assign(shoes=rows.shoes * 1000), "shoes", True),
        (lambda rows: rows[rows.town == "Rome"], "town", False),
        (lambda rows: rows.assign(shoes=rows.shoes + 1.2, income=rows.income + 4), "income", False),
        (lambda rows: rows.assign(town=rows.town.replace("Rome", "Paris")), "town", True),
        (lambda rows: rows.assign(shoes=rows.shoes.mask(rows.index % 5 == 0)), "shoes", True),
    ],
)
def test_what_moved_is_named_first(predictor, change, first, withheld):
    found = monitor(predictor, change(loans(600, 1)))
    assert found["drift"] and found["columns"][0]["name"] == first and first in found["sentence"]
    assert (found["estimated"]["accuracy"] is None) == withheld


def test_copies_of_a_few_rows_are_no_evidence(predictor):
    assert not monitor(predictor, pd.concat([loans(15, 1)] * 100))["drift"]
    assert not monitor(predictor, pd.concat([loans(300, 1), *[loans(1, 2)] * 100]))["drift"]


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns", "%Y%m%d", "%d.%m.%Y"])
def test_a_time_may_be_a_timestamp_or_a_date_in_any_usual_form(predictor, unit):
    rows = loans(200, 1)
    days = pd.to_datetime(rows.day)
    when = days.dt.strftime(unit) if "%" in unit else days.dt.as_unit(unit).astype("int64")
    periods = monitor(predictor, rows.assign(when=when), time="when")["periods"]
    assert {period["period"]: period["examples"] for period in periods} == rows.day.str[
        :7
    ].value_counts().to_dict()
    for wrong, words in (
        ("", "empty in every row"),
        ("soon", "dates or numbers"),
        ("01/02/2024", "day or the month"),
    ):
        with pytest.raises(SwagError, match=words):
            monitor(predictor, rows[:5].assign(when=wrong), time="when")


def test_the_command_finds_the_period_sets_its_status_and_logs_to_mlflow(run, tmp_path):
    rows = loans(900, 1)
    rows.loc[rows.day >= "2024-02", "income"] /= 12
    rows.to_csv(tmp_path / "new.csv", index=False)
    arguments = [
        "monitor",
        str(run),
        str(tmp_path / "new.csv"),
        "--time",
        "DAY",
        "--out",
        str(tmp_path / "m.json"),
    ]
    assert [
        app([*arguments, *more], standalone_mode=False) for more in ([], ["--fail-on-drift"])
    ] == [None, 3]
    found, note = (
        json.loads(file.read_text()) for file in (tmp_path / "m.json", run / "mlflow.json")
    )
    assert [period["period"] for period in found["periods"] if period["drift"]] == [
        "2024-02",
        "2024-03",
    ]
    assert (tmp_path / "m.html").read_text().count("data:image/png") == 2
    history = MlflowClient(note["uri"]).get_metric_history(note["run_id"], "monitor.drift")
    assert [(point.step, point.value) for point in history] == [(0, 1), (1, 1)]
    with pytest.raises(SwagError, match="isn't from an earlier monitor"):
        monitor(run, rows, run / "results.json")


def test_the_results_rank_the_columns_and_a_prediction_names_the_odd_one(run, predictor):
    importance = results_of(run)["importance"]
    assert (
        list(importance)[:2] == ["income", "town"]
        and abs(importance["shoes"]) < importance["income"] / 20
    )
    rows = loans(4, 0).assign(
        income=[50, 50, 50, 50], shoes=[42, 52, 42, 4200], town=["Oslo", "Oslo", "Paris", "Oslo"]
    )
    frame = predictor.predict(rows)
    assert (
        frame["unfamiliar_column"].tolist() == ["", "shoes", "town", "shoes"]
        and not frame["unseen"][1]
    )


@pytest.mark.parametrize("is_ordered", [False, True])
def test_p_values_keep_their_level_and_are_fisher_s(is_ordered):
    generator, histogram = np.random.default_rng(0), Histogram("", list("abcdefgh"), is_ordered)
    p_values = []
    for _ in range(300):
        shares = generator.dirichlet(np.full(8, 0.5))
        samples = [Sample(generator.multinomial(size, shares), size) for size in (400, 60)]
        p_values.append(compare(histogram, *samples).p_value)
    assert np.mean(np.array(p_values) < 0.05) <= 0.05
    pair = compare(
        Histogram("", ["a", "b"], False),
        Sample(np.array([90, 10]), 100),
        Sample(np.array([30, 20]), 50),
    )
    assert pair.p_value == pytest.approx(
        4 * stats.fisher_exact([[90, 10], [30, 20]], "greater").pvalue
    )


def test_customers_with_many_rows_are_no_more_evidence_than_they_are(tmp_path):
    def visits(count, seed):
        generator = np.random.default_rng(1000 + seed)
        sizes = np.ceil(generator.lognormal(0.3, 1.3, count)).astype(int)
        rows = loans(count, seed).drop(columns="day").loc[np.repeat(np.arange(count), sizes)]
        return rows.assign(shoes=generator.normal(42, 2, len(rows)))

    visits(150, 0).to_csv(tmp_path / "t.csv", index=False)
    predictor = Predictor(
        fit(tmp_path, tmp_path / "t.csv", "--group", "id", more=["train.epochs=2"])
    )
    assert sum(monitor(predictor, visits(150, seed))["drift"] for seed in range(1, 21)) <= 1


def test_a_few_rows_cannot_show_that_nothing_drifted(predictor):
    few, many = (monitor(predictor, loans(count, 1)) for count in (8, 200))
    assert not few["can_tell"] and "can't be told" in few["sentence"] and many["can_tell"]


def test_importance_ranks_a_large_effect_over_a_sharp_one(tmp_path):
    generator = np.random.default_rng(0)
    age, smokes = generator.uniform(20, 60, 800), generator.random(800) < 0.2
    cost = 250 * age + 25_000 * smokes + generator.normal(0, 50 + 5000 * smokes)
    pd.DataFrame({"age": age, "smokes": smokes, "cost": cost}).to_csv(
        tmp_path / "t.csv", index=False
    )
    importance = results_of(fit(tmp_path, tmp_path / "t.csv", target="cost"))["importance"]
    assert importance["smokes"] > importance["age"] > 0

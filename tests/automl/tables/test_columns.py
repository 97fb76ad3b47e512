"""What becomes of a column, and what the split follows, is decided by what the values show."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.promises import World
from swag_dist.core.store.location import Location
from swag_dist.training.data import evidence
from swag_dist.training.data.examples import NEW, join
from swag_dist.training.data.folds import with_folds
from swag_dist.training.data.options import InputOptions, SourceOptions
from swag_dist.training.data.packing import open_source, pack
from swag_dist.training.data.rounding import coarse_range
from tests.automl.tables.test_tables import source_of


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def spec_of(tmp_path, table, **options):
    return source_of(tmp_path, table, target=["y"], **options).spec


def are_new(spec, rows):
    return join(list(spec.read_memory(rows, InputOptions())))[NEW].any(1).tolist()


def noise(rng, rows):
    return pd.DataFrame({"a": rng.normal(size=rows).round(3), "y": rng.normal(size=rows).round(3)})


@pytest.mark.parametrize("random_split", [False, True])
@pytest.mark.parametrize("target", ["counts", "classes"])
def test_every_fold_trains_on_every_category_of_replicates(tmp_path, rng, target, random_split):
    spray = np.repeat(np.arange(6), 40)
    y = rng.poisson(np.array([15, 16, 2, 5, 3, 22])[spray]) if target == "counts" else spray // 2
    table = pd.DataFrame({"spray": np.array(list("ABCDEF"))[spray], "y": y})
    source = source_of(tmp_path, table, target=["y"], random_split=random_split)
    folds = (
        with_folds(pack(source, Location.of(tmp_path / "p")), 5, 0)
        .splits["validation"]
        .metadata["folds"]
    )
    assert pd.crosstab(spray, folds).min().min() > 0


def test_replicates_of_continuous_inputs_stay_together_only_if_new_inputs_can_be_predicted(
    tmp_path, rng
):
    x = rng.normal(size=(60, 3)).round(3).repeat(4, 0)
    table = pd.DataFrame(x, columns=list("abc"))
    smooth, arbitrary = x.sum(1), 3 * rng.normal(size=60).repeat(4)
    assert not spec_of(tmp_path, table.assign(y=smooth + rng.normal(size=240))).repeats_by_chance
    assert spec_of(tmp_path, table.assign(y=arbitrary + rng.normal(size=240))).repeats_by_chance


def test_duplicates_are_found_although_each_has_a_new_id(tmp_path, rng):
    table = pd.concat([noise(rng, 100).assign(b=rng.normal(size=100))] * 3)
    source = source_of(tmp_path, table.assign(key=rng.integers(10**9, size=300)), target=["y"])
    assert len(set(source.assignment.groups["train"])) == 100


@pytest.mark.parametrize(
    "name", ["max_bid", "financial_aid", "price_index", "order", "customer", "id"]
)
def test_no_column_is_left_out_for_its_name(tmp_path, rng, name):
    table = noise(rng, 300).assign(**{name: rng.integers(1000, 900_000, 300)})
    assert name in spec_of(tmp_path, table.assign(y=table.y + table[name] / 1e5)).input_names


@pytest.mark.parametrize(
    "counter",
    [
        np.arange(1, 241),
        np.arange(1000, 1480, 2)[:240] // 2,
        np.delete(np.arange(360), np.s_[::3]),
        np.arange(240) * 7 % 240,
    ],
)
@pytest.mark.parametrize("write", [int, "R{:04d}".format])
def test_a_row_counter_is_left_out_of_a_sorted_file(tmp_path, rng, counter, write):
    table = noise(rng, 240).assign(obs=list(map(write, counter)), y=np.repeat(["a", "b", "c"], 80))
    assert spec_of(tmp_path, table).input_names == ["a"]


@given(st.integers(0, 1000), st.integers(5, 500), st.sampled_from([2, 10, 100, 10_000]))
def test_a_quantity_is_never_taken_for_a_counter(seed, rows, spread):
    values = np.random.default_rng(seed).normal(0, spread, rows).round()
    assert not evidence.counts_rows(values) or (np.diff(values) > 0).all()


@pytest.mark.parametrize("each", [3, 9, 10])
@pytest.mark.parametrize(
    ("name", "write"), [("country", "land {}".format), ("patient_id", "P{}".format), ("chick", int)]
)
def test_subjects_with_effects_of_their_own_are_used_and_new_ones_are_unseen(
    tmp_path, rng, each, name, write
):
    subject = np.arange(120).repeat(each)
    table = noise(rng, len(subject)).assign(**{name: [write(2 * number) for number in subject]})
    spec = spec_of(tmp_path, table.assign(y=table.y + table.a + rng.normal(0, 5, 120)[subject]))
    assert [len(column.values) for column in spec.categories()] == [120]
    assert are_new(spec, [{"a": 0, name: write(number)} for number in (10, 11)]) == [False, True]


@pytest.mark.parametrize(
    "effect", [lambda x: x / 5, lambda x: 3 * np.sin(x / 4), lambda x: 4 * (x > 31)]
)
def test_a_quantity_in_whole_numbers_gets_no_labels(tmp_path, rng, effect):
    table = noise(rng, 900).assign(age=rng.integers(60, size=900))
    assert not spec_of(tmp_path, table.assign(y=table.y + effect(table.age))).categories()


def test_a_new_value_is_not_unseen_where_most_values_were_new(tmp_path, rng):
    table = noise(rng, 200).assign(
        city=["Oslo"] * 80 + [f"town{rng.integers(10**6)}" for _ in range(120)]
    )
    assert are_new(spec_of(tmp_path, table), [{"a": 0, "city": "Hell"}]) == [False]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, filler: filler + ("非常满意" if x > 12 else "质量很差"),
        lambda x, filler: f"{x:.2f}kg",
        lambda x, filler: f"{int(x)}:{int(x % 1 * 60):02d}",
        lambda x, filler: f"{filler}@{'uni.edu' if x > 12 else 'shop.com'}",
    ],
)
def test_text_that_never_repeats_is_used_if_it_tells_the_target(tmp_path, rng, write):
    x, fillers = (
        rng.uniform(0, 24, 300),
        ["".join(rng.choice(list("我们昨天买了这个产品"), 8)) for _ in range(300)],
    )
    table = noise(rng, 300).assign(note=list(map(write, x, fillers)))
    assert spec_of(tmp_path, table).input_names == ["a"]
    spec = spec_of(tmp_path, table.assign(y=table.y + x / 4))
    inputs = join(list(spec.read_memory(table, InputOptions())))["x"][:, 1:]
    assert max(abs(np.corrcoef(column, x)[0, 1]) for column in inputs.T) > 0.8


def test_years_of_a_panel_are_a_time_and_years_of_building_are_not(tmp_path, rng):
    year, state = np.tile(np.arange(2000, 2015), 30), np.arange(30).repeat(15)
    for spread in (1, 100):  # of the states, which may dwarf the trend
        y = rng.normal(0, spread, 30)[state] + year / 2 + rng.normal(size=450)
        panel = pd.DataFrame({"state": [f"s{number}" for number in state], "wave": year, "y": y})
        assert spec_of(tmp_path, panel.sample(frac=1, random_state=0)).table.time == "wave"
    houses = noise(rng, 450).assign(year=2020 - rng.exponential(20, 450).astype(int))
    spec = spec_of(tmp_path, houses.assign(y=houses.y + houses.year / 10))
    assert spec.table.time is None and spec.columns[1].unseen_after == 2020


def test_a_time_split_that_would_leave_categories_out_is_not_made(tmp_path, rng):
    day = np.arange(400)
    table = pd.DataFrame(
        {"date": day.astype("datetime64[D]").astype(str), "batch": [f"b{n // 20}" for n in day]}
    )
    spec = spec_of(tmp_path, table.assign(y=day / 50 + rng.normal(size=400)))
    assert spec.table.time is None and spec.columns[1].unseen_after == 399


def test_counts_and_ratings_keep_their_order_and_codes_are_classes(tmp_path, rng):
    x = rng.normal(size=(600, 4)).round(3)
    table = pd.DataFrame(x, columns=list("abcd"))
    targets = {
        "regression": [
            rng.poisson(np.exp(x[:, 0] / 4)),
            rng.poisson(2, 600),
            (3 + x[:, 0] + rng.normal(size=600)).round().clip(1, 5).astype(int),
        ],
        "classification": [
            (x + rng.normal(size=x.shape)).argmax(1),
            rng.integers(4, size=600),
            (x[:, 0] > 0) * 1,
        ],
    }
    for task, examples in targets.items():
        assert [spec_of(tmp_path, table.assign(y=y)).task for y in examples] == [task] * 3
    assert spec_of(
        tmp_path, table.assign(y=targets["regression"][0]), task="classification"
    ).classes


def test_the_target_in_another_form_is_left_out_unless_it_is_all_that_there_is(tmp_path, rng):
    table = (
        noise(rng, 200).assign(log=lambda t: t.y + t.a).assign(y=lambda t: np.exp(t.log.round(6)))
    )
    assert spec_of(tmp_path, table.round({"log": 6})).input_names == ["a"]
    assert (
        "log"
        in spec_of(tmp_path, table.round({"log": 6}).assign(a=rng.normal(size=200))).input_names
    )


def test_a_stray_word_is_a_missing_value_and_a_common_one_is_an_input(tmp_path, rng):
    table = noise(rng, 300).astype(str)
    table.loc[7, "a"], table.loc[9, "y"], table.loc[20:60, "a"] = "broken", "ask", "T"
    source = source_of(tmp_path, table, target=["y"])
    assert (
        "'T' (41), 'broken' (1)" in dict(source.column_uses)["a"] and "'ask'" in source.warnings[0]
    )
    assert source.streams["train"].examples == 299
    assert are_new(source.spec, {"a": ["1", "t", "unknown", None]}) == [False, False, True, False]


def test_names_that_differ_in_case_are_two_columns(tmp_path, rng):
    table = noise(rng, 50).rename(columns={"a": "b"}).assign(B=5 + rng.normal(size=50))
    spec = spec_of(tmp_path, table)
    table[["B", "b"]].to_csv(new := tmp_path / "new.csv", index=False)
    for read in (spec.read_path(new, InputOptions()), spec.read_memory(table, InputOptions())):
        np.testing.assert_allclose(next(read)["x"], table[["B", "b"]])
    with pytest.raises(ValueError, match="needs both columns"):
        next(spec.read_memory(table[["b"]], InputOptions()))
    assert open_source(str(tmp_path / "t.csv"), SourceOptions(target=["B"])).spec.input_names == [
        "b",
        "y",
    ]


def test_no_value_of_a_single_row_is_stored(tmp_path, rng):
    table = noise(rng, 60).assign(city=["Oslo", "Köln"] * 29 + ["jane@example.com", "Oslo"])
    table.loc[3, ["a", "y"]] = 987654.32, 123456.78
    stored = pack(source_of(tmp_path, table, target=["y"]), Location.of(tmp_path / "p")).spec
    assert not any(value in stored.model_dump_json() for value in ("jane", "987654", "123456."))
    assert are_new(stored, {"a": [0, 0], "city": ["Jane@example.com", "joe"]}) == [False, True]


@given(st.floats(-1e100, 1e100), st.floats(-1e100, 1e100))
def test_a_coarse_range_is_hardly_wider(first, second):
    low, high = sorted((first, second))
    start, end = coarse_range(low, high)
    slack = 1e-12 * max(abs(low), abs(high))
    assert (
        start - slack <= low and high <= end + slack and end - start <= 1.021 * (high - low) + slack
    )


@pytest.mark.parametrize("seed", [6, 39])
def test_subjects_stay_together_though_their_class_is_too_rare_to_predict_well(tmp_path, seed):
    table = World(seed).tables()[0]
    table.to_csv(tmp_path / "t.csv", index=False)
    source = open_source(str(tmp_path / "t.csv"), SourceOptions(target=["y"]))
    assert source.spec.table.groups == [table.columns[-1]]

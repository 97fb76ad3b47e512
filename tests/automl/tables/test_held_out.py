"""Held-out data is really held out: copies and groups stay together, and a trend is tested last."""

import io
import tarfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from swag_dist import SwagError
from swag_dist.automl.language import corpus
from swag_dist.automl.language.kind import Language
from swag_dist.automl.tables import sampling
from swag_dist.automl.text.tokens import TextInput
from swag_dist.core.store.location import Location
from swag_dist.training.data import splitting
from swag_dist.training.data.examples import join
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.prepare import prepare_data
from swag_dist.training.data.shards import read_shard
from swag_dist.training.data.spec import Stream
from tests.automl.tables.test_tables import source_of
from tests.support.runs import command, small

SIZES = {"validation_size": 0.1, "test_size": 0.1, "target": ["y"]}


def coin_flips(rows, seed=0):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.normal(size=(rows, 3)).round(3), columns=list("abc"))
    return table.assign(y=generator.choice(["no", "yes"], rows))


def visits(patients, each, seed=0):
    table = coin_flips(patients, seed).assign(who=np.arange(patients))
    table = table.loc[table.index.repeat(each)].reset_index(drop=True)
    return table.assign(a=np.random.default_rng(seed).normal(size=len(table)).round(3))


def split(tmp_path, table, **options):
    source = source_of(tmp_path, table, **SIZES | options)
    return source, table.assign(split=source.assignment.owners["train"])


def stay_together(assigned, columns):
    return assigned.groupby(columns)["split"].nunique().max() == 1


def inputs_by_split(dataset):
    found = {}
    for name, shards in dataset.splits.items():
        examples = join([read_shard(shards, record, dataset.spec) for record in shards.records])
        if dataset.spec.encoded:
            found[name] = {Image.open(io.BytesIO(x)).convert("L").tobytes() for x in examples["x"]}
        else:
            found[name] = {x.tobytes() for x in examples["x"]}
    return found


def assert_apart(dataset):
    train, validation, test = (inputs_by_split(dataset)[name] for name in splitting.SPLITS)
    assert not (train & validation or train & test or validation & test)


@pytest.mark.parametrize("is_large", [False, True])
def test_copies_of_a_row_stay_together_whatever_their_ids_and_targets(
    tmp_path, monkeypatch, is_large
):
    if is_large:
        monkeypatch.setattr(sampling, "_LEAST_SAMPLE", 100)
        monkeypatch.setattr(sampling, "_SAMPLE_CELLS", 100)
    table = pd.concat([coin_flips(200)] * 4, ignore_index=True).assign(id=range(800))
    table.loc[::7, "y"] = "yes"
    source, assigned = split(tmp_path, table)
    assert stay_together(assigned, list("abc")) and np.bincount(assigned["split"]).tolist() == [
        640,
        80,
        80,
    ]
    assert "600 examples have the same inputs" in source.assignment.remarks[0]
    assert not stay_together(split(tmp_path, table, random_split=True)[1], list("abc"))


def test_rows_that_repeat_by_chance_are_no_copies(tmp_path):
    table = coin_flips(1000).assign(a=lambda t: t["a"] > 0, b=lambda t: t["b"].round(), c=1)
    source, assigned = split(tmp_path, table)
    assert source.spec.repeats_by_chance and np.bincount(assigned["split"]).tolist() == [
        800,
        100,
        100,
    ]
    assert not split(tmp_path, pd.concat([coin_flips(100)[["a", "y"]]] * 4))[
        0
    ].spec.repeats_by_chance


def test_a_test_file_s_copies_are_left_out_and_counted(tmp_path):
    table = coin_flips(200)
    pd.concat([table[:30], coin_flips(50, 1)]).to_csv(test := tmp_path / "test.csv", index=False)
    chosen = source_of(tmp_path, table, test=str(test), **SIZES).assignment
    assert (
        chosen.owners["test"].tolist() == [-1] * 30 + [2] * 50
        and "30 of the 80" in chosen.warnings[0]
    )
    table.to_csv(test, index=False)
    command("pack", tmp_path / "t.csv", "--target", "y", "--test", test, "--out", tmp_path / "p")
    assert_apart(dataset := Dataset.open(Location.of(tmp_path / "p")))
    assert (
        dataset.splits["test"].examples == 20
        and "held out from training instead" in dataset.warnings[0]
    )


@pytest.mark.parametrize("kind", ["arrays", "images", "masks", "shards"])
def test_copies_stay_together_in_every_kind_of_data(tmp_path, kind):
    pictures = np.random.default_rng(0).integers(256, size=(20, 6, 6), dtype=np.uint8)
    x, y = np.tile(pictures, (3, 1, 1)), np.arange(60) % 2
    if kind == "shards":
        with tarfile.open(tmp_path / "0.tar", "w") as tar:
            for row in range(60):
                Image.fromarray(x[row]).save(picture := io.BytesIO(), "PNG")
                for field, content in (("png", picture.getvalue()), ("cls", b"%d" % y[row])):
                    (info := tarfile.TarInfo(f"{row}.{field}")).size = len(content)
                    tar.addfile(info, io.BytesIO(content))
        dataset = prepare_data(small(tmp_path / "*.tar", tmp_path))
    else:
        np.savez(tmp_path / "x.npz", x=x, y=y)
        for row in range(60):
            folders = (
                {"images": x[row], "masks": x[row] % 2}
                if kind == "masks"
                else {f"{y[row]}": x[row]}
            )
            for folder, pixels in folders.items():
                (tmp_path / "in" / folder).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(
                    tmp_path / f"in/{folder}/{row}.{'png' if row < 40 else 'bmp'}"
                )
        source = [tmp_path / ("x.npz" if kind == "arrays" else "in")]
        command(
            "pack",
            *source,
            *["--task", "segmentation"] * (kind == "masks"),
            "--out",
            tmp_path / "p",
        )
        dataset = Dataset.open(Location.of(tmp_path / "p"))
    assert_apart(dataset)
    assert (dataset.splits["test"].examples, len(set(dataset.splits["test"].groups))) == (6, 2)


def test_text_that_repeats_is_never_held_out_wherever_its_blocks_start():
    tokens = np.random.default_rng(0).integers(1000, size=64 * 50 + 3)
    blocks = np.tile(tokens, 2)[: 64 * 100].reshape(100, 64)
    chosen = corpus.last_held_out({"train": Stream(100, [{"input_ids": blocks}])}, SourceOptions())
    assert chosen.owners["train"].tolist() == [0] * 40 + [1] * 5 + [2] * 5 + [-1] * 50
    text = TextInput(column="", name="", tokenizer="", config={}, max_tokens=64)
    spec = Language(vocabulary=1000, inputs={}, text=text)
    seen = np.unique(spec.training_keys({"input_ids": blocks[:25]}))
    assert spec.were_seen({"input_ids": blocks[50:]}, seen).tolist() == [True] * 25 + [False] * 25


@pytest.mark.parametrize(
    ("name", "write", "each", "options"),
    [
        ("patient_id", "P{}".format, 8, {}),
        ("patient_id", int, 8, {}),
        ("subject#", int, 25, {}),
        ("CustomerID", lambda number: 2**62 + number, 20, {}),
        ("ticket", "T-{}".format, 3, {}),
        ("device", "D{}".format, 20, {"drop": ["device"]}),
    ],
)
def test_the_rows_of_an_id_that_share_their_target_stay_together(
    tmp_path, name, write, each, options
):
    table = visits(150, each).rename(columns={"who": name})
    table[name] = table[name].map(write)
    source, assigned = split(tmp_path, table, **options)
    assert source.spec.table.groups == [name] and name not in source.spec.input_names
    assert stay_together(assigned, name) and f"Grouped by {name}" in source.assignment.remarks[-1]


def test_nothing_is_grouped_or_ordered_without_cause(tmp_path):
    for seed in range(10):
        generator = np.random.default_rng(seed)
        table = coin_flips(600, seed).assign(
            patient_id=generator.integers(100, size=600),
            day=np.datetime64("2020-01-01") + np.arange(600),
            paid=lambda t: (t["y"] == "yes") * 100 + t.index % 40,
            born=lambda t: (
                np.datetime64("1960-01-01") + (t.index + 5000 * (t["y"] == "yes")).to_numpy()
            ),
        )
        form = split(tmp_path, table, drop=["paid"])[0].spec.table
        assert (form.groups, form.time) == ([], None)


def test_groups_of_a_test_file_that_training_has_are_left_out_unless_it_is_all_about_them(tmp_path):
    table, test = visits(120, 4).rename(columns={"who": "user_id"}), tmp_path / "test.csv"
    table[390:].to_csv(test, index=False)
    chosen = source_of(tmp_path, table[:390], test=str(test), **SIZES).assignment
    assert chosen.owners["test"].tolist() == [-1] * 2 + [2] * 88
    table[::4].to_csv(test, index=False)
    chosen = source_of(tmp_path, table[table.index % 4 > 0], test=str(test), **SIZES).assignment
    assert (
        chosen.owners["test"] == 2
    ).all() and "describe those, and not new ones" in chosen.warnings[0]


@pytest.mark.parametrize("form", ["date", "dropped", "timestamp"])
def test_where_the_target_moves_with_time_the_latest_rows_are_tested(tmp_path, form):
    generator, days = np.random.default_rng(0), np.datetime64("2020-01-01") + np.arange(500)
    table = coin_flips(500).assign(y=generator.normal(size=500).cumsum(), sold_at=days.astype(str))
    if form == "timestamp":
        table["sold_at"] = days.astype("datetime64[s]").astype(int)
    source, assigned = split(
        tmp_path, table.sample(frac=1, random_state=0), drop=["sold_at"] * (form == "dropped")
    )
    assert assigned.sort_index()["split"].tolist() == [0] * 400 + [1] * 50 + [2] * 50
    assert "latest rows by sold_at" in source.assignment.remarks[0]
    assert "are promises" in source.assignment.warnings[0]


def test_only_a_steady_trend_is_carried_into_the_future(tmp_path):
    days, noise = np.arange(600), np.random.default_rng(0).normal(size=600)
    table = pd.DataFrame({"date": days.astype("datetime64[D]").astype(str)})
    steady = split(tmp_path, table.assign(y=days / 20 + noise))[0].spec.columns[0]
    assert (steady.latest, steady.unseen_after) == (None, None)
    # Nothing predicts a random walk's future, so its rows are split at random, and later ones flagged.
    walk = split(tmp_path, table.assign(y=noise.cumsum()))[0].spec.columns[0]
    assert walk.latest == walk.unseen_after == 599
    x = np.random.default_rng(1).normal(size=600)
    assert (
        split(tmp_path, table.assign(x=x, y=noise.cumsum() + 20 * x))[0].spec.columns[0].latest
        == 479
    )


def test_groups_stay_whole_in_a_split_by_time(tmp_path):
    table = visits(200, 3).rename(columns={"who": "patient"})
    table["day"] = (
        np.datetime64("2020-01-01") + table["patient"].to_numpy() * 3 + np.arange(600) % 3 * 4
    ).astype(str)
    table["y"] = table["patient"] / 50 + table["b"]
    source, assigned = split(tmp_path, table)
    assert (source.spec.table.groups, source.spec.table.time) == (["patient"], "day")
    assert stay_together(assigned, "patient") and assigned["split"].is_monotonic_increasing
    with pytest.raises(SwagError, match="can't go with --group"):
        split(tmp_path, table, group="patient", random_split=True)


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(11, 25)), min_size=1, max_size=20))
def test_joined_keys_are_the_connected_components(pairs):
    ids, copies = np.array(pairs, np.uint64).T
    linked = ((ids[:, None] == ids) & (ids > 0)) | (copies[:, None] == copies)
    reached = np.linalg.matrix_power(linked.astype(float), len(pairs)) > 0
    keys = splitting.joined([ids, copies])
    assert np.array_equal(keys[:, None] == keys, reached)

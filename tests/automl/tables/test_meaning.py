"""A value is read as it was meant, and no row vanishes."""

import io
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from swag_dist import SwagError
from swag_dist.automl.tables import sampling
from swag_dist.core.store.location import Location
from swag_dist.keys import digest
from swag_dist.training.data import decoding
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.kinds.images.files import Levels, open_image
from swag_dist.training.data.labels import ignored_label
from tests.automl.tables.test_tables import read, source_of
from tests.support.runs import command, houses


def parquet(**columns):
    pq.write_table(pa.table(columns), content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize("kind", [pa.int64(), pa.uint64(), pa.decimal128(25, 0)])
def test_long_numbers_keep_every_digit_as_categories(tmp_path, kind):
    codes = [2**60 + 1, 2**60 + 2, None] * 10
    typed = pa.array(
        [c and Decimal(c) for c in codes] if pa.types.is_decimal(kind) else codes, kind
    )
    content = parquet(code=typed, price=np.arange(30) / 7)
    (column,) = source_of(tmp_path, content, "t.parquet", categorical=["code"]).spec.columns
    assert column.categories == [str(2**60 + 1), str(2**60 + 2), "(missing)"]


def test_a_json_key_may_come_late_or_change_its_type(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_PIECE_CHARACTERS", 100)
    rows = [{"size": None, "price": 1.5}] * 30
    rows += [{"size": size, "by": "staff", "price": 2} for size in (3, 4.5, "N/A", "6")]
    spec, x, y = read(tmp_path, "\n".join(map(json.dumps, rows)), "t.jsonl")
    assert len(y) == 34 and spec.input_names == ["by", "size"]
    assert [row[1:] for row in x[30:]] == [[3, 0], [4.5, 0], [4.5, 1], [6, 0]]


def test_the_order_of_the_rows_changes_no_kind_task_or_unit(tmp_path):
    late = np.arange(30_000) >= 25_000
    table = pd.DataFrame(
        {
            "price": np.where(late, np.arange(30_000) % 70, 0),
            "channel": np.where(late, ["web", "shop"] * 15_000, ""),
            "discount": np.where(late, ["5%", "5%", "10%"] * 10_000, ""),
        }
    )
    first, second = (source_of(tmp_path, rows).spec for rows in (table, table[::-1]))
    assert first.columns == second.columns and first.classes is second.classes is None
    assert (
        first.columns[0].categories == ["shop", "web", "(missing)"] and first.columns[1].unit == "%"
    )


def test_rare_categories_outside_the_sample_are_known(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_LEAST_SAMPLE", 1000)
    monkeypatch.setattr(sampling, "_SAMPLE_CELLS", 1000)
    shops = ["big"] * 8000 + [f"s{number}" for number in range(1000)]
    (column,) = source_of(
        tmp_path, pd.DataFrame({"shop": shops, "price": np.arange(9000) / 2})
    ).spec.columns
    assert column.pooled_keys == set(map(digest, set(shops) - {"big"}))


def test_codes_are_categories_and_classes(tmp_path):
    table = pd.DataFrame(
        {"zip": ["00501", "10001"] * 60, "price": [f"{n:04d}" for n in range(30)] * 4}
    )
    spec = source_of(tmp_path, table).spec
    assert spec.columns[0].categories == ["00501", "10001"] and spec.classes[:2] == ["0000", "0001"]
    typed = parquet(zip=["94103", "10001"] * 5, size=["5", "12"] * 5, price=np.arange(10) / 3)
    assert [
        bool(column.categories) for column in source_of(tmp_path, typed, "t.parquet").spec.columns
    ] == [False, True]
    tickets = pd.DataFrame(
        {
            "ticket": [*range(80), *(f"PC {n}" for n in range(20))],
            "a": np.arange(100) % 7,
            "price": 1.5,
        }
    )
    assert source_of(tmp_path, tickets).spec.input_names == ["a"]


@pytest.mark.parametrize("label", ["Total", "Grand total:", "Summe", "Average", ""])
def test_a_totals_row_is_left_out_and_named(tmp_path, label):
    table = houses(50, 0).round(1)
    price = table["price"].mean() if label == "Average" else table["price"].sum()
    table.loc[50] = [label, table["area"].sum(), "", round(price)]
    source = source_of(tmp_path, table)
    assert source.streams["train"].examples == 50 and "line 52" in source.warnings[0]


def test_subtotals_are_left_out_but_not_a_category_named_total(tmp_path):
    parts = [
        pd.concat(
            [of_city, pd.DataFrame([{"id": f"{city} Total", "price": of_city["price"].sum()}])]
        )
        for city, of_city in houses(50, 0).groupby("city")
    ]
    assert source_of(tmp_path, pd.concat(parts)).streams["train"].examples == 50
    assert (
        source_of(tmp_path, houses(50, 0).replace("Oslo", "Total")).streams["train"].examples == 50
    )


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("between", [[], ["red|1"]])
def test_quotes_that_swallow_a_row_are_refused_by_line(tmp_path, delimiter, between):
    rows = ["phrase|price", "red|1", '"Come in.|2', *between, 'Sit down" she said.|3', "blue|4"]
    with pytest.raises(SwagError, match="line 3: a quote is left open"):
        read(tmp_path, "\n".join(rows).replace("|", delimiter))


def test_a_text_with_commas_and_line_breaks_is_one_cell(tmp_path):
    assert read(tmp_path, 'phrase,price\n"Hello, you\nthere",1.5\nred,2\nred,3\n')[2] == [1.5, 2, 3]


def test_a_test_file_has_the_decimal_mark_of_the_training_file(tmp_path):
    (tmp_path / "test.csv").write_text("size;price\n1.200;3\n")
    source = source_of(tmp_path, "size;price\n1.200,5;5\n7;6,5\n", test=str(tmp_path / "test.csv"))
    assert next(iter(source.streams["test"].blocks))["x"].tolist() == [[1200]]


@pytest.mark.parametrize(
    ("labels", "ignored"),
    [
        ([-100, 0, 1], -100),
        ([0, 1, 2, 255], 255),
        ([*range(1000), -100], -100),
        ([0, 255], None),
        ([0, 128, 255], None),
        (range(256), None),
        ([-100, 0, 100], None),
        ([-1, 0, 1], None),
    ],
)
def test_the_label_that_stands_for_none(labels, ignored):
    assert ignored_label(list(labels), None) == ignored


@pytest.mark.parametrize(("label", "flags"), [(-100, []), (-1, ["--ignore", "-1"])])
@pytest.mark.parametrize("file", ["t.npz", "t.csv"])
def test_examples_with_an_ignored_label_are_left_out_and_counted(tmp_path, file, label, flags):
    x, y = np.arange(100.0)[:, None], np.array([0, 1, 0, 1, label] * 20)
    np.savez(tmp_path / "t.npz", x=x, y=y)
    pd.DataFrame({"x": x[:, 0], "y": y}).to_csv(tmp_path / "t.csv", index=False)
    command("pack", tmp_path / file, "--target", "y", *flags, "--out", tmp_path / "p")
    dataset = Dataset.open(Location.of(tmp_path / "p"))
    assert dataset.spec.classes == ["0", "1"] and "20 of the 100" in dataset.warnings[0]
    assert sum(shards.examples for shards in dataset.splits.values()) == 80


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("offset", [0, 32_000])
def test_16_bit_images_keep_their_range(tmp_path, suffix, offset):
    generator = np.random.default_rng(0)
    for name, level in (("dark", 40), ("bright", 200)):
        (tmp_path / "in" / name).mkdir(parents=True)
        for index in range(10):
            pixels = (offset + generator.integers(level - 30, level + 30, (40, 40))).astype(
                np.uint16
            )
            pixels[0, 0] = 65_535  # a hot pixel
            Image.fromarray(pixels).save(tmp_path / f"in/{name}/{index}.{suffix}")
    command("pack", tmp_path / "in", "--out", tmp_path / "p")
    spec = Dataset.open(Location.of(tmp_path / "p")).spec
    assert spec.levels == (offset + 10, offset + 229) and spec.std[0] > 80


def test_16_bit_images_that_use_their_range_are_divided_by_256():
    Image.fromarray(np.array([[0, 511, 65_535]], np.uint16)).save(content := io.BytesIO(), "PNG")
    (levels := Levels()).add(content.getvalue())
    assert np.asarray(open_image(content.getvalue(), levels=levels.found()))[0, :, 0].tolist() == [
        0,
        1,
        255,
    ]

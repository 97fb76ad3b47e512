import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swag_dist import SwagError
from swag_dist.automl.tables import csv_file
from swag_dist.automl.tables.cells import TableForm
from swag_dist.automl.tables.encoding import Column
from swag_dist.automl.tables.gaussian_net import Tabular
from swag_dist.automl.tables.kind import Table
from swag_dist.training.data import splitting
from swag_dist.training.data.examples import join
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.packing import open_source
from swag_dist.training.data.schema.inputs import Field

CLEAN = "size,city,price\n1234.5,Köln,10.25\n-2,Oslo,20.5\n0.125,Köln,7\n"


def source_of(tmp_path, content, name="t.csv", **options):
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    options = {"target": ["price"], "validation_size": 0, "test_size": 0} | options
    return open_source(str(tmp_path / name), SourceOptions(**options))


def read(tmp_path, content, name="t.csv", **options):
    source = source_of(tmp_path, content, name, **options)
    examples = join(list(source.streams["train"].blocks))
    return source.spec, examples["x"].tolist(), examples["y"].tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234").encode("cp1252"),
        CLEAN.replace("1234.5", '"1,234.5"').replace("-2", "−2"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "Prices, by city\n,,\n" + CLEAN.replace("\n", "\n\n") + ",,\n",
        "sep=,\n" + CLEAN.replace(",", " , ").replace("\n", ",\n"),
        CLEAN.replace("size,city,price", "SIZE,City,Price").replace("Köln,7", "KÖLN,7"),
        ",price,city,size\n0,10.25,Köln,1234.5\n1,20.5,Oslo,-2\n2,7,Köln,0.125",
        pd.read_csv(io.StringIO(CLEAN)).astype({"city": "category"}).to_parquet(),
        CLEAN.replace("20.5\n", "20.5,,\n \n") + "size,city,price\n",
        CLEAN.replace(",Köln", ', "Köln"').replace("-2", "(2)"),
        CLEAN.replace("\n", "\r").replace("10.25", "$10.25").replace("20.5", "$20.5"),
        pd.read_csv(io.StringIO(CLEAN)).to_json(orient="records", lines=True),
    ],
    ids=range(15),
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    spec, x, y = read(
        tmp_path, content, {b"PAR1": "t.parquet", '{"si': "t.jsonl"}.get(content[:4], "t.csv")
    )
    assert (x, y) == ([[0, 1234.5], [1, -2], [0, 0.125]], [10.25, 20.5, 7])
    assert spec.columns[0].categories == ["Köln", "(other)"] and spec.classes is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "1,Oslo\n", "line 5 doesn't match the 3 columns"),
        (CLEAN.replace("20.5", "20,5"), "line 3 doesn't match"),
        (CLEAN.replace("20.5", '"20,5"'), "points and commas are mixed"),
        (CLEAN.replace("price", "prize"), "no column 'price'. Did you mean 'prize'"),
        (CLEAN.replace("city", "size"), "two columns named"),
        ("size;price\n1,234;5\n7;6\n", "line 2: '1,234'.*--decimal"),
        ("day,price\n01/02/2026,1.5\n03/02/2026,2\n", "--date-order"),
        ("day,price\n13/02/2026,1.5\n03/14/2026,2\n", "day first in '13/02/2026'"),
        ("at,price\n2026-02-03 10:00+01:00,1.5\n2026-02-01 10:00,2\n", "has a time zone in"),
        ("size,price\n1 kg,5.5\n2 kg,6\n2 lb,6\n", "line 4: '2 lb'.* isn't a number in kg"),
        ("size,price\n5%,5.5\n0.06,6\n", "line 3: '0.06'"),
        ('size,note,price\n1,"a\nb",2.5\ninf,c,3\n2,d,4\n', "line 4: .* infinite"),
        ("0.5,1.25,3,0\n0.7,2.5,14,1\n", "no header"),
        ('price,size,note\n1.5,1,"big\n2.5,2,a\n3.5,3,b\n', "line 2: a quote is left open"),
        ("size,price\n1,NA\n2,\n", "No row .* has a value for price"),
        ("size,price\n1,1.5\n1,2\n", "size is left out: constant"),
        ("size,price\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_what_is_missing_or_in_doubt_is_named(tmp_path, content, message):
    with pytest.raises(SwagError, match=message):
        read(tmp_path, content)


def test_options_settle_what_is_in_doubt(tmp_path):
    assert read(tmp_path, "size;price\n1,234;5\n7;6\n", decimal=",")[1] == [[1.234], [7]]
    twice = CLEAN + CLEAN.partition("\n")[2]
    labels = "size,price\n" + "1,10\n2,9\n" * 3
    assert read(tmp_path, labels)[0].classes == ["9", "10"]
    assert read(tmp_path, labels, task="regression")[0].classes is None
    assert read(tmp_path, twice, drop=["CITY"], categorical=["size"])[0].input_shape == (3,)
    assert read(tmp_path, "d,price\n01/02/2026,1.5\n03/02/2026,2\n", date_order="dmy")[1] == [
        [20485],
        [20487],
    ]
    spec, x, y = read(tmp_path, "0.5,a,3.5\n0.7,b,4\n0.5,a,3\n", target=["3"], no_header=True)
    assert (spec.input_names, x, y) == (["1", "2"], [[0.5, 0], [0.7, 1], [0.5, 0]], [3.5, 4, 3])


@pytest.mark.parametrize(
    ("encoding", "cities", "option"),
    [
        ("cp1252", ["Zürich", "São Paulo"], None),
        ("utf-8", ["Казань", "東京"], None),
        ("cp1250", ["Plzeň", "Łódź"], None),
        ("mac_roman", ["Köln", "Málaga"], "mac_roman"),
    ],
)
def test_text_in_other_encodings_is_read_rightly_however_late_it_comes(
    tmp_path, encoding, cities, option
):
    rows = "city,price\n" + "A,1.5\n" * 20_000 + "".join(f"{city},2\n" for city in cities) * 300
    assert source_of(tmp_path, rows.encode(encoding), encoding=option).spec.columns[
        0
    ].categories == ["A", *sorted(cities, key=str.casefold)]


@pytest.mark.parametrize(
    ("encoding", "header", "cities"),
    [
        ("cp1251", "город", ["Казань", "Москва", "Нижний Новгород"]),
        ("cp932", "市区町村の名前", ["さいたま市", "つくば市", "東京都"]),
        ("gbk", "城市名称", ["上海市", "北京市", "广州市"]),
    ],
)
def test_tables_in_other_scripts_are_recognised(tmp_path, encoding, header, cities):
    rows = "".join(f"{city},{index}.5\n" for index, city in enumerate(cities * 10))
    (column,) = source_of(tmp_path, f"{header},price\n{rows}".encode(encoding)).spec.columns
    assert (column.name, column.categories) == (header, cities)


@given(
    st.lists(
        st.sampled_from(["{0},{0}.5", "{0},{0}.5,,", "", ",", " ", '"{0}",{0}.5,']),
        min_size=1,
        max_size=60,
    )
)
def test_rows_of_any_width_keep_their_order_and_lines_across_blocks(tmp_path_factory, forms):
    lines = ["a,b", *(form.format(line) for line, form in enumerate(forms, 2))]
    (path := tmp_path_factory.getbasetemp() / "odd.csv").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_file, "_BLOCK_BYTES", 40)
        blocks = list(csv_file.DelimitedTable(path, ["a", "b"], "utf-8", header=True).blocks())
    expected = [line for line, form in enumerate(forms, 2) if "{" in form]
    assert [line for block in blocks for line in block.positions] == expected
    assert [cell for block in blocks for cell in block["b"].to_pylist()] == [
        f"{n}.5" for n in expected
    ]


def messy(rows=400):
    generator = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "customer_id": generator.permutation(10 * rows)[:rows],
            "code": [f"c{row}" for row in range(rows)],
            "note": [f"a note about {row}" for row in range(rows)],
            "same": 1,
            "size": np.where(
                np.arange(rows) % 10, generator.normal(size=rows).round(3).astype(str), "?"
            ),
            "unit": ["mW", "MW", "W", "NA"] * (rows // 4 - 1) + ["kW", "GW", "W", "W"],
            "day": pd.date_range("2024-01-01", periods=rows).strftime("%d.%m.%Y"),
            "shop": np.arange(rows) % 20,
            "price": generator.lognormal(size=rows).round(4),
        }
    )


def test_each_column_is_described_and_what_is_useless_is_left_out(tmp_path):
    table = messy()
    table.loc[[3, 7], "price"] = None
    source = source_of(tmp_path, table)
    notes, warnings = dict(source.column_uses), " ".join(source.warnings)
    assert list(notes) == list(table) and source.spec.input_names == ["day", "shop", "size", "unit"]
    assert "counts the rows" in notes["customer_id"] and "no word is common" in notes["note"]
    assert "10.1% missing (?)" in notes["size"] and "2 rare pooled" in notes["unit"]
    assert "2 of the 400 rows" in warnings and "line 5" in warnings and "mW = MW" in warnings
    parts = [column.part for column in source.spec.columns if column.name == "day"]
    assert parts == ["value", "year_sin", "year_cos", "week_sin", "week_cos"]
    assert source.spec.columns[-1].categories == ["mW", "W", "(other)", "(missing)"]


def test_gaps_are_filled_from_the_training_rows_alone(tmp_path):
    table = pd.DataFrame(
        {"t": range(10), "size": [1, 2, 9, None, 3, 4, 70, 80, None, 90], "price": 1.5}
    )
    spec, x, _ = read(tmp_path, table, time="t", validation_size=2, test_size=2, task="regression")
    assert [row[:2] for row in x[2:4] + x[8:9]] == [[9, 0], [3, 1], [3, 1]]
    assert [column.part for column in spec.columns[:2]] == ["value", "gap"]


def test_groups_stay_together_and_the_latest_rows_are_held_out(tmp_path):
    table, sizes = (
        messy().sample(frac=1, random_state=0),
        {"validation_size": 0.1, "test_size": 0.2},
    )
    grouped = source_of(tmp_path, table, group="shop", **sizes)
    owners = grouped.assignment.owners["train"]
    assert table.assign(split=owners).groupby("shop")["split"].nunique().max() == 1
    assert np.bincount(owners).tolist() == [280, 40, 80] and "shop" not in grouped.spec.input_names
    owners = source_of(tmp_path, table, time="day", **sizes).assignment.owners["train"]
    assert owners[np.argsort(table.index)].tolist() == [0] * 280 + [1] * 40 + [2] * 80
    with pytest.raises(SwagError, match="too few to keep the splits apart"):
        source_of(tmp_path, table, group="same", **sizes)


@given(st.lists(st.integers(1, 200), min_size=2, max_size=6), st.integers(0, 9))
def test_each_class_is_held_out_in_proportion(counts, seed):
    labels, generator = np.repeat(np.arange(len(counts)), counts), np.random.default_rng(seed)
    sizes = {"validation": len(labels) // 10, "test": len(labels) // 5}
    owners = splitting.stratified(labels, sizes, generator)
    for split, size in enumerate(sizes.values(), 1):
        in_split = np.bincount(labels[owners == split], minlength=len(counts))
        assert (
            in_split.sum() == size
            and np.abs(in_split - np.array(counts) * size / len(labels)).max() < 2
        )


def test_a_feature_that_gives_the_target_away_is_named_and_no_other(tmp_path):
    table = messy().assign(
        tax=lambda t: (t["price"] / 5).round(2), hint=lambda t: t["price"] * (1 + t["shop"] / 20)
    )
    leaks = [
        warning for warning in source_of(tmp_path, table).warnings if "gives the target" in warning
    ]
    assert len(leaks) == 1 and "'tax'" in leaks[0]


def test_labels_come_from_several_columns_or_from_lists(tmp_path):
    columns = read(tmp_path, "x,a,b\n1,yes,0\n2,no,0\n3,1,1\n", target=["a", "b"])
    lists = read(tmp_path, 'x,t\n1,a\n2,\n3,"b, A"\n', target=["t"], task="multilabel")
    for spec, _, y in (columns, lists):
        assert (spec.labels, y) == (["a", "b"], [[1, 0], [0, 0], [1, 1]])
    with pytest.raises(SwagError, match=r"line 3.* no logarithm"):
        read(tmp_path, "x,price\n1,2.5\n2,0\n", log_target=True)


def test_the_tabular_model_draws_in_outliers_but_not_inputs_beyond_the_training_range():
    column = Column(name="a", knots=[-1.0, 0.0, 10.0])
    inputs = {"x": Field(dtype="float64", shape=[1])}
    model = Tabular(
        Table(
            inputs=inputs,
            columns=[column],
            mean=[0],
            std=[1],
            table=TableForm(encoding="utf-8", headerless_columns=None),
        ),
        2,
    )
    model.body = model.head = torch.nn.Identity()
    seen = model(torch.tensor([[0.1], [10.0], [110.0], [210.0]])).flatten().tolist()
    edge, step = 2 * np.arcsinh(5), 100 / np.sqrt(26)
    assert seen == pytest.approx([0.1, edge, edge + step, edge + 2 * step], rel=1e-3)


def test_a_workbook_with_a_title_and_an_empty_row_reads_as_the_clean_table(tmp_path):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for row in (
        ["Prices"],
        [],
        ["size", "city", "price"],
        [1234.5, "Köln", 10.25],
        [],
        [-2, "Oslo", 20.5],
        ["0.125", "Köln", 7],
    ):
        book.active.append(row)
    book.create_sheet("notes").append(["ignored"])
    book.save(content)
    assert read(tmp_path, content.getvalue(), "t.xlsx")[1:] == read(tmp_path, CLEAN)[1:]
    for damaged in (content.getvalue()[:900], CLEAN):
        with pytest.raises(SwagError, match="damaged, or isn't an Excel workbook"):
            read(tmp_path, damaged, "t.xlsx")

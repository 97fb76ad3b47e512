import io

import pandas as pd
import pytest

from swag_dist import SwagError
from swag_dist.data.index import join
from swag_dist.data.sources.choose import SourceOptions, open_source

CLEAN = "size,city,price\n1234.5,Köln,10.25\n-2,Oslo,20.5\n0.125,Köln,7\n"


def read(tmp_path, content, name="t.csv", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    source = open_source(str(tmp_path / name), SourceOptions(**{"target": "price"} | options))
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
    ],
    ids=range(11),
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    spec, x, y = read(tmp_path, content, "t.parquet" if content[:4] == b"PAR1" else "t.csv")
    assert (x, y) == ([[0, 1234.5], [1, -2], [0, 0.125]], [10.25, 20.5, 7])
    assert spec.columns[0].categories == ["Köln", "Oslo"] and spec.classes is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("-2", ""), "line 3: the value of column 'size' is missing"),
        (CLEAN.replace("20.5", "NA"), "line 3: the value of column 'price' is missing"),
        (CLEAN.replace("Oslo", ""), "line 3: the value of column 'city' is missing"),
        (CLEAN.replace("-2", "two"), "line 3: 'two' in column 'size' isn't a number"),
        (CLEAN + "1,Oslo\n", "line 5 doesn't match the 3 columns"),
        (CLEAN.replace("20.5", "20,5"), "line 3 doesn't match"),
        (CLEAN.replace("20.5", '"20,5"'), "points and commas are mixed"),
        (CLEAN.replace("price", "prize"), "no column 'price'. Did you mean 'prize'"),
        (CLEAN.replace("city", "Size"), "two columns named"),
        ("size;price\n1,234;5\n7;6\n", "line 2: '1,234'.*--decimal"),
        ("day,price\n2026-01-02,1.5\n", "is a date or has a unit"),
        ("size,price\n1,$5\n2,$6\n", "is a date or has a unit"),
        ('price,size,note\n1.5,1,"big\n2.5,2,a\n3.5,3,b\n', "line 2: a quote is left open"),
        (CLEAN.replace("Oslo", "NA"), "line 3: 'NA' in column 'city' looks like a missing value"),
        ("size,price\n1,yes\n2,?\n3,no\n", "line 3.*missing value"),
        ("size,price\n12 kg,1.5\n", "is a date or has a unit"),
        ("size,price\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_what_is_missing_or_in_doubt_is_named(tmp_path, content, message):
    with pytest.raises(SwagError, match=message):
        read(tmp_path, content)


def test_options_settle_what_is_in_doubt(tmp_path):
    assert read(tmp_path, "size;price\n1,234;5\n7;6\n", decimal=",")[1] == [[1.234], [7]]
    labels = "size,price\n" + "1,10\n2,9\n" * 3
    assert read(tmp_path, labels)[0].classes == ["9", "10"]
    assert read(tmp_path, labels, task="regression")[0].classes is None
    assert read(tmp_path, CLEAN, drop=["CITY"], categorical=["size"])[0].input_shape == (3,)

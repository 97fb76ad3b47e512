"""A value means at prediction what it meant in training, whatever its neighbours and its file."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from swag_dist import SwagError
from swag_dist.training.data.examples import NEW, join
from swag_dist.training.data.options import InputOptions
from tests.automl.tables.test_tables import read, source_of

POINTS, COMMAS = "size,price\n1.5,1.5\n70.25,2.5\n", "size;price\n1,5;1,5\n70,25;2,5\n"


def inputs(spec, given, **options):
    reader = spec.read_path if hasattr(given, "suffix") else spec.read_memory
    return join(list(reader(given, InputOptions(**options))))["x"][:, 0].tolist()


def workbook(path, rows, formats=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, form in dict(formats).items():
        book.active[cell].number_format = form
    book.save(path)
    return path


@pytest.mark.parametrize("training", [POINTS, COMMAS])
def test_a_typed_number_is_never_parsed_again(tmp_path, training):
    spec = source_of(tmp_path, training).spec
    assert inputs(spec, [{"size": 45.125}, {"size": "3,5"}, {"size": "2.5"}]) == [45.125, 3.5, 2.5]
    assert inputs(spec, workbook(tmp_path / "n.xlsx", [["size"], [45.125], [2]])) == [45.125, 2]
    (lines := tmp_path / "n.jsonl").write_text(
        "\n".join(json.dumps({"size": size}) for size in (45.125, "2"))
    )
    assert inputs(spec, lines) == [45.125, 2]


def test_a_file_whose_cells_dispute_the_decimal_mark_is_refused(tmp_path):
    spec = source_of(tmp_path, POINTS).spec
    (file := tmp_path / "n.csv").write_text('size,note\n45.125,a\n"3,5",b\n')
    with pytest.raises(SwagError, match=r"'45.125'.*--decimal"):
        inputs(spec, file)
    with pytest.raises(SwagError, match="--decimal"):
        read(tmp_path, 'size,price\n45.125,1\n"3,5",2\n')


def test_no_row_says_how_another_s_date_is_read(tmp_path):
    spec = source_of(tmp_path, "day,price\n2024-01-01,1.5\n2024-01-03,2.5\n").spec
    with pytest.raises(SwagError, match="day or the month first"):
        inputs(spec, {"day": ["03/04/2024", "13/04/2024"]})


@pytest.mark.parametrize(
    ("trained", "new", "hour"),
    [
        ("-07:00", "-07:00", 17),
        ("-07:00", "Z", 10),
        ("-07:00", "", None),
        ("", "+02:00", None),
        ("", "Z", 10),
        ("Z", "", 10),
    ],
)
def test_a_time_has_the_zone_of_training_or_is_refused(tmp_path, trained, new, hour):
    spec = source_of(
        tmp_path, f"at,price\n2024-01-01 10:00{trained},1.5\n2024-01-03 11:00{trained},2.5\n"
    ).spec
    if hour is None:
        with pytest.raises(SwagError, match="time zone"):
            inputs(spec, {"at": [f"1970-01-01T10:00:00{new}"]})
    else:
        assert inputs(spec, {"at": [f"1970-01-01T10:00:00{new}"]}) == [pytest.approx(hour / 24)]


def test_a_percentage_in_a_workbook_is_read_as_it_is_shown_or_as_training_had_it(tmp_path):
    book = workbook(tmp_path / "n.xlsx", [["size"], [0.07], [7]], {"A2": "0.0%", "A3": '0"%"'})
    assert inputs(source_of(tmp_path, POINTS).spec, book) == [0.07, 7]
    spec = source_of(tmp_path, "size,price\n5%,1.5\n9%,2.5\n").spec
    assert inputs(spec, workbook(tmp_path / "n.xlsx", [["size"], [0.07]], {"A2": "0%"})) == [7]
    assert next(spec.read_memory({"size": [0.07, 7.0]}, InputOptions()))[NEW][:, 0].tolist() == [
        True,
        False,
    ]


def test_a_workbook_s_hidden_sheets_and_blank_far_cells_count_for_nothing(tmp_path):
    book = openpyxl.Workbook()
    for sheet, size in ((book.active, 1), (book.create_sheet("shown"), 2)):
        sheet.append(["size"])
        sheet.append([size])
    book.worksheets[0].sheet_state, book.active, book["shown"]["AZ100000"] = "hidden", 1, " "
    book.save(file := tmp_path / "n.xlsx")
    assert inputs(source_of(tmp_path, POINTS).spec, file) == [2]
    assert pd.read_excel(file, "shown", engine="calamine")["size"][0] == 2


def test_a_row_of_units_is_left_out_and_counted(tmp_path):
    table = "size,city,weight,price\nm²,,kg,EUR\n" + "".join(
        f"{n}.5,Oslo,{n % 7},{n}.25\n" for n in range(30)
    )
    source, said = source_of(tmp_path, table), []
    assert source.streams["train"].examples == 30 and "1 of the 31 rows" in source.warnings[0]
    assert (
        len(inputs(source.spec, tmp_path / "t.csv", warn=said.append)) == 30 and "line 2" in said[0]
    )
    assert len(inputs(source.spec, tmp_path / "t.csv", keeps_rows=True)) == 31


def test_dashes_for_units_a_total_and_wide_digits_change_no_prediction(tmp_path):
    rows = "".join(f"{n}.5,{'Oslo' if n % 3 else 'Total'},{n % 7}\n" for n in range(31))
    spec = source_of(tmp_path, f"size,city,price\n{rows}").spec
    clean, wide = inputs(spec, tmp_path / "t.csv"), rows.replace("12.5", "\uff11\uff12\uff0e\uff15")
    assert len(clean) == 31  # the last is in the city Total
    for text in (f"-,,\n{rows}", f"{rows}480.5,Total,\n", f"{rows}15.5,Average,\n", wide):
        (file := tmp_path / "new.csv").write_text(f"size,city,price\n{text}")
        assert np.array_equal(inputs(spec, file, warn=print), clean)


def test_a_number_among_dates_is_refused(tmp_path):
    spec = source_of(
        tmp_path, "day,price\n" + "".join(f"2021-03-{n + 1:02},{n % 3}.5\n" for n in range(30))
    ).spec
    (file := tmp_path / "new.csv").write_text("day\n44284\n")
    with pytest.raises(SwagError, match="line 2: '44284' in column 'day' is a number"):
        inputs(spec, file)


def test_a_header_that_was_escaped_for_a_spreadsheet_names_the_same_column(tmp_path):
    (chosen := tmp_path / "next.csv").write_text("row,'+/-,price\n3,9.5,4.5\n")
    assert read(tmp_path, POINTS.replace("size", "+/-"), more=[str(chosen)])[1] == [
        [1.5],
        [70.25],
        [9.5],
    ]


def test_rounding_to_float32_moves_no_value_to_another_bin(tmp_path):
    table = pd.DataFrame({"dose": [0.1, 0.2, 0.3, 0.7] * 20, "price": np.arange(80) / 3})
    spec = source_of(tmp_path, table).spec
    whole, short = (
        spec.bins(next(spec.read_memory(table.astype(kind), InputOptions())))
        for kind in ("f8", "f4")
    )
    np.testing.assert_array_equal(whole, short)

"""What `pack` learned holds for `predict`, and what training never saw is never passed as safe."""

import io
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from swag_dist import Predictor, SwagError
from tests.support.runs import command, complete, pack_arrays, small

ROW = {
    "Area": 1200.0,
    "day": "2024-03-01",
    "year": 2021,
    "zip": "00501",
    "paid": True,
    "flag": 1,
    "city": "Plzeň",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on a table with semicolons and decimal commas, in Windows-1250."""
    folder, generator, rows = tmp_path_factory.mktemp("new"), np.random.default_rng(0), 1500
    table = pd.DataFrame(
        {
            "Area": generator.uniform(800, 3000, rows).round(2),
            "day": (np.datetime64("2024-01-01") + generator.integers(200, size=rows)).astype(str),
            "year": generator.integers(2020, 2023, rows),
            "zip": generator.choice(["00501", "10001"], rows),
            "paid": generator.random(rows) < 0.5,
            "flag": generator.integers(2, size=rows),
            "city": generator.choice(["Plzeň", "Łódź"], rows),
        }
    )
    table["size"] = np.where(table["Area"] > 1900, "large", "small")
    table.to_csv(folder / "t.csv", index=False, sep=";", decimal=",", encoding="cp1250")
    command(
        "pack",
        folder / "t.csv",
        "--target",
        "size",
        "--validation-size",
        "0.4",
        "--out",
        folder / "p",
    )
    complete(small(folder / "p", folder))
    return folder / "run"


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor(run)


@pytest.mark.parametrize(
    ("change", "is_unseen"),
    [
        ({}, False),
        ({"Area": 3200}, False),
        ({"day": "2031-01-01", "year": 2031}, False),
        ({"Area": 1_200_000}, True),
        ({"Area": 1.2}, True),
        ({"Area": -999}, True),
        ({"Area": None}, True),
        ({"day": "1970-01-01"}, True),
        ({"day": "9999-12-31"}, True),
        ({"city": "Brno"}, True),
    ],
)
def test_what_training_never_saw_is_unseen_and_for_review(predictor, change, is_unseen):
    (row,) = predictor.predict([ROW | change], max_error=0.3).itertuples()
    is_beyond_training = change == {"Area": 3200}
    assert row.unseen == is_unseen and row.review == row.unfamiliar == (
        is_unseen or is_beyond_training
    )


def test_predict_counts_unseen_rows_by_column(run, tmp_path, capsys):
    rows = [ROW, ROW | {"Area": 9e6}, ROW | {"Area": 9e6, "city": "Brno"}, ROW | {"day": ""}]
    pd.DataFrame(rows).to_csv(tmp_path / "n.csv", index=False)
    command("predict", run, tmp_path / "n.csv", "--out", tmp_path / "o.csv")
    said = capsys.readouterr().err
    assert "3 of the rows" in said and "By column: Area (2), city (1), day (1)." in said


def test_arrays_far_outside_the_training_range_are_unseen(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    complete(small(pack_arrays(tmp_path / "p", {"train": (x, x[:, 0] > 0)}), tmp_path))
    assert Predictor(tmp_path / "run").predict(np.array([[3.0, 0], [0, 50]]))[
        "unseen"
    ].tolist() == [False, True]


@pytest.mark.parametrize(
    "change",
    [
        {"Area": "1.200"},
        {"Area": "1.200,00"},
        {"Area": "1200.0"},
        {"Area": Decimal(1200)},
        {"zip": 501},
        {"paid": 1},
        {"paid": "TRUE"},
        {"flag": True},
    ],
)
def test_a_value_means_the_same_however_it_is_sent(predictor, change):
    pd.testing.assert_frame_equal(predictor.predict([ROW | change]), predictor.predict([ROW]))


def test_a_float_beside_a_gap_or_a_text_keeps_its_decimal_point(predictor):
    expected = predictor.predict([ROW | {"Area": 999.125}])["confidence"][0]
    for other in (None, "1.200,5"):
        frame = predictor.predict([ROW | {"Area": 999.125}, ROW | {"Area": other}])
        assert frame["confidence"][0] == pytest.approx(expected)


@pytest.mark.parametrize("delimiter", [";", "\t"])
@pytest.mark.parametrize("encoding", ["cp1250", "utf-8"])
def test_a_file_has_the_decimal_mark_and_the_encoding_that_were_learned(
    predictor, tmp_path, delimiter, encoding
):
    table = pd.DataFrame([ROW | {"Area": "1.200"}])
    table.to_csv(file := tmp_path / "n.csv", index=False, sep=delimiter, encoding=encoding)
    pd.testing.assert_frame_equal(predictor.predict(file), predictor.predict([ROW]))
    table.to_csv(file, index=False)  # commas between cells speak for a decimal point
    with pytest.raises(SwagError, match="could have decimals or thousands"):
        predictor.predict(file)


def test_kept_columns_keep_their_types_and_every_digit(run, tmp_path):
    table, ids = pd.DataFrame([ROW] * 3), [2**60 + 1, None, 2**60 + 3]
    table["id"], table["when"] = (
        pd.array(ids, "Int64"),
        pd.to_datetime([1, 2, 3], unit="ns", utc=True),
    )
    table["cost"], table["tags"] = [Decimal("1.10")] * 3, [["a"], [], ["b", "c"]]
    table.to_parquet(tmp_path / "n.parquet")
    (tmp_path / "n.jsonl").write_text("\n".join(json.dumps(ROW | {"id": key}) for key in ids))
    kept = ["id", "when", "cost", "tags", "paid"]
    command(
        "predict",
        run,
        tmp_path / "n.parquet",
        *(f"--keep={n}" for n in kept),
        "--out",
        out := tmp_path / "o.parquet",
    )
    assert pq.read_table(out, columns=kept).equals(
        pq.read_table(tmp_path / "n.parquet", columns=kept)
    )
    pd.testing.assert_frame_equal(pd.read_parquet(out)[kept[:2]], table[kept[:2]])
    command("predict", run, tmp_path / "n.jsonl", "--keep", "id", "--out", out)
    assert pq.read_table(out)["id"].equals(pa.chunked_array([ids]))
    for name in ("n.parquet", "n.jsonl"):
        command("predict", run, tmp_path / name, "--keep", "id", "--out", tmp_path / "o.csv")
        assert pd.read_csv(tmp_path / "o.csv", dtype=str)["id"].fillna("").tolist() == [
            str(n or "") for n in ids
        ]


@pytest.mark.parametrize("name", ["o.csv", "o.parquet"])
def test_only_earlier_predictions_are_replaced_without_overwrite(run, tmp_path, name):
    pd.DataFrame([ROW]).to_csv(tmp_path / "n.csv", index=False)
    predict = ["predict", run, tmp_path / "n.csv", "--out", out := tmp_path / name]
    command(*predict, "--max-error", "0.3")
    command(*predict)
    earlier = pd.read_csv(out) if name == "o.csv" else pd.read_parquet(out)
    for other in (pd.DataFrame([ROW]), earlier.assign(checked="by me")):
        (other.to_csv if name == "o.csv" else other.to_parquet)(out, index=False)
        before = out.read_bytes()
        with pytest.raises(SwagError, match="add --overwrite"):
            command(*predict)
        assert out.read_bytes() == before
    command(*predict, "--overwrite")
    assert out.read_bytes() != before


def test_an_image_is_the_same_as_a_path_as_bytes_and_as_a_pillow_object(images, tmp_path):
    complete(small(images, tmp_path))
    noise = np.random.default_rng(0).integers(256, size=(6, 9, 4), dtype=np.uint8)
    (exif := Image.Exif())[274] = 6
    Image.fromarray(noise[..., 0] % 2).convert("P").save(tmp_path / "0.png", transparency=0)
    Image.fromarray(noise).save(tmp_path / "1.png")
    Image.fromarray(noise[..., :3]).save(tmp_path / "2.jpg", exif=exif)
    Image.fromarray(noise[..., :3]).save(tmp_path / "3.tif", exif=exif)
    Image.fromarray(noise[..., 0].astype(np.uint16) * 200).save(tmp_path / "4.png")
    files, predictor = sorted(tmp_path.glob("?.*")), Predictor(tmp_path / "run")
    expected, contents = (
        predictor.predict(files).drop(columns="file"),
        [f.read_bytes() for f in files],
    )
    for given in (contents, [Image.open(io.BytesIO(content)) for content in contents]):
        pd.testing.assert_frame_equal(predictor.predict(given), expected)


def test_draws_differ_inside_autocast(predictor):
    expected = predictor.predict([ROW | {"Area": 1900}])["model_uncertainty"][0]
    with torch.autocast("cpu", torch.bfloat16):
        assert predictor.predict([ROW | {"Area": 1900}])["model_uncertainty"][0] > expected / 2

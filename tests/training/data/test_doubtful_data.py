"""Data that would give a confident wrong answer is refused, mended or warned of."""

import io
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest

from swag_dist import Predictor, SwagError
from swag_dist.core.store.location import Location, locked
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.prepare import prepare_data
from tests.support.runs import command, complete, image_arrays, pack_arrays, small

X = np.random.default_rng(0).normal(size=(300, 2))


@pytest.fixture
def shards(tmp_path):
    folder = tmp_path / "shards"
    folder.mkdir()
    for shard, name in enumerate(["train-00", "train-01", "validation-00"]):
        with tarfile.open(folder / f"{name}.tar", "w") as tar:
            for row in range(100 * shard, 100 * shard + 100):
                np.save(array := io.BytesIO(), X[row])
                for field, content in (("npy", array.getvalue()), ("cls", b"%d" % (row % 2))):
                    info = tarfile.TarInfo(f"{row}.{field}")
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))
    return folder


def test_a_held_out_shard_leaves_the_training_data(shards, tmp_path):
    (tmp_path / "link").symlink_to(shards)
    splits = prepare_data(
        small(shards, tmp_path, {"data.test": str(tmp_path / "link/validation-00.tar")})
    ).splits
    assert {name: split.examples for name, split in splits.items()} == {
        "train": 180,
        "validation": 20,
        "test": 100,
    }


def test_splits_that_cannot_be_kept_apart_are_refused(shards, tmp_path):
    held = str(shards / "validation-00.tar")
    copy = str(shutil.copy(held, tmp_path / "copy.tar"))
    for changes, message in [
        ({"data.test": held, "data.validation": held}, "in both data.validation and data.test"),
        ({"data.test": str(shards)}, "every shard"),
        ({"data.test": copy}, "is a copy of the train shard"),
    ]:
        with pytest.raises(SwagError, match=message):
            prepare_data(small(shards, tmp_path, changes))
    np.savez(file := tmp_path / "a.npz", x=X, y=X[:, 0])
    with pytest.raises(SwagError, match="itself"):
        command("pack", file, "--test", file, "--out", tmp_path / "p")


def test_images_are_not_moved_without_their_masks(tmp_path):
    x, _ = image_arrays(80, 0)
    flip = {"data.augment.flip": True}
    with pytest.raises(SwagError, match="not their targets"):
        prepare_data(small(pack_arrays(tmp_path / "masks", {"train": (x, x > 99)}), tmp_path, flip))
    boxes = pack_arrays(tmp_path / "boxes", {"train": (x, np.ones((80, 4)))})
    assert "boxes" in prepare_data(small(boxes, tmp_path, flip)).warnings[0]


@pytest.mark.automl
def test_test_labels_that_training_lacks_are_refused_or_if_few_warned_of(tmp_path, capsys):
    table = pd.DataFrame({"a": X[:, 0], "y": np.where(X[:, 1] > 0, ">50K", "<=50K")})
    table.to_csv(tmp_path / "train.csv", index=False)
    pack = [
        "pack",
        tmp_path / "train.csv",
        "--target",
        "y",
        "--test",
        tmp_path / "test.csv",
        "--out",
        tmp_path / "p",
    ]
    table["a"] += 10
    table.assign(y=table["y"] + "?").to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(SwagError, match=r"300 of the 300 test examples.*'<=50K\?'"):
        command(*pack)
    with pytest.raises(SwagError, match="'-1'"):
        pack_arrays(
            tmp_path / "p", {"train": (X, np.arange(300) % 2), "test": (X, np.full(300, -1))}
        )
    table.assign(y=["other", *table["y"][1:]]).to_csv(tmp_path / "test.csv", index=False)
    command(*pack)
    assert "1 of the 300 test examples" in capsys.readouterr().err


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("priced")
    table = pd.DataFrame(
        {"area": X[:, 0], "when": 1.7e9, "zero": 0, "price": 300 + 50 * X[:, 0] + X[:, 1]}
    )
    table.to_csv(folder / "t.csv", index=False)
    command("pack", folder / "t.csv", "--target", "price", "--out", folder / "p")
    complete(small(folder / "p", folder, {"train.lr": 0.01}))
    return folder


@pytest.mark.automl
def test_a_constant_column_has_no_effect(priced):
    assert Dataset.open(Location.of(priced / "p")).spec.input_names == ["area"]
    rows = {"area": [1.0, 1.0], "when": [1.7e9, 1.7e9 + 86_400], "zero": [0, 5]}
    same, later = Predictor(priced / "run").predict(rows)["mean"]
    assert same == later


@pytest.mark.automl
def test_a_row_that_overflows_is_named(priced):
    predictor = Predictor(priced / "run")
    with pytest.raises(SwagError, match=r"Row 9001 .* 1e\+41 in column 'area'"):
        predictor.predict({"area": [1.0] * 9000 + [1e41], "when": 0, "zero": 0})


def test_a_row_that_overflows_inside_the_model_is_named(tmp_path):
    complete(
        small(
            pack_arrays(tmp_path / "p", {"train": (X, X[:, 0] > 0)}),
            tmp_path,
            {"model.args.hidden": [64]},
        )
    )
    with pytest.raises(SwagError, match=r"Row 2 .*infinite or NaN"):
        Predictor(tmp_path / "run").predict(np.array([[0, 0], [2.5e38, 2.5e38]]))


@pytest.mark.automl
def test_a_huge_value_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("a,price\n1,2.5\n2,1e200\n3,4.5\n")
    with pytest.raises(SwagError, match=r"line 3, column 'price': 1e\+200 is too large"):
        command("pack", tmp_path / "t.csv", "--target", "price", "--out", tmp_path / "p")
    with pytest.raises(SwagError, match=r"y, row 7: -1e\+200"):
        pack_arrays(tmp_path / "p", {"train": (X, np.where(np.arange(300) == 7, -1e200, 1))})
    pack_arrays(tmp_path / "p", {"train": (X, np.r_[1e30, X[1:, 0]])}, validation=0, test=0)
    assert "1e+30, dwarfs" in Dataset.open(Location.of(tmp_path / "p")).warnings[0]


@pytest.mark.automl
def test_pack_and_predict_clear_what_a_killed_one_left_but_not_a_live_one_s(priced, tmp_path):
    dead = [tmp_path / ".p.0123abcd.partial/train-00000.tar", tmp_path / "o.csv.0123abcd.partial"]
    live = tmp_path / "o.csv.4567abcd.partial"
    for file in (*dead, live):
        file.parent.mkdir(exist_ok=True)
        file.touch()
    with locked(str(live)):
        command("pack", priced / "t.csv", "--target", "price", "--out", tmp_path / "p")
        command("predict", priced / "run", priced / "t.csv", "--out", tmp_path / "o.csv")
    assert {file.name for file in tmp_path.iterdir()} == {"p", "o.csv", live.name}

import errno
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from swag_dist import Predictor, SwagError, audit, monitor, select
from swag_dist.core.store.location import Location
from swag_dist.training.config.stored import open_run
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.prepare import prepare_data
from tests.automl.triage.conftest import QUICK, fit, loans
from tests.support.runs import command, image_arrays


def test_it_picks_the_smallest_margins_without_copies_and_keeps_labels_that_were_filled_in(
    run, tmp_path
):
    new, trained = loans(300, 1).drop(columns="repaid"), pd.read_csv(run.parent / "loans.csv")[3:]
    pool = pd.concat(
        [new, new.assign(id="copy"), trained.drop(columns="repaid")], ignore_index=True
    )
    pool.to_csv(tmp_path / "pool.csv", index=False)
    choose = [
        "select",
        run,
        tmp_path / "pool.csv",
        "--count",
        20,
        "--out",
        out := tmp_path / "next.csv",
    ]
    for _ in range(2):
        command(*choose)
    chosen = pd.read_csv(out)
    assert list(chosen) == ["row", *new, "repaid"] and chosen["repaid"].isna().all()
    assert (
        chosen["row"].tolist()
        == Predictor(run).predict(new).confidence.nsmallest(20).index.tolist()
    )
    assert chosen["id"].tolist() == new["id"][chosen["row"]].tolist() and "'=Köln" in set(
        chosen["town"]
    )
    assert select(run, pool, 20)["row"].tolist() == chosen["row"].tolist()
    assert "20 of 1,197 examples" in (tmp_path / "next.html").read_text()

    chosen.assign(repaid=["yes"] + [""] * 19).to_csv(out, index=False, sep=";", encoding="utf-16")
    before = out.read_bytes()
    for target in (out, run.parent / "loans.csv"):
        with pytest.raises(SwagError, match="would be lost"):
            command(*choose[:-1], target)
    assert out.read_bytes() == before
    half = loans(300, 1).assign(repaid=lambda rows: rows.repaid.where(rows.index % 2 == 0))
    assert (select(run, half, 20)["row"] % 2 == 1).all()
    with pytest.raises(SwagError, match="Every example"):
        select(run, trained, 5)


def labelled_choice(run, folder):
    pool = loans(400, 1)
    select(run, pool.drop(columns="repaid"), 40, folder / "next.csv")
    chosen = pd.read_csv(folder / "next.csv")
    return chosen.assign(repaid=pool["repaid"][chosen["row"]].to_numpy())


@pytest.mark.long
def test_chosen_rows_train_every_chain_and_are_never_scored(run, tmp_path):
    labelled_choice(run, tmp_path).to_csv(tmp_path / "next.csv", index=False, sep=";", decimal=",")
    loans(50, 2).to_parquet(tmp_path / "more.parquet")
    second = fit(
        tmp_path, tmp_path / "next.csv", run.parent / "loans.csv", tmp_path / "more.parquet"
    )
    dataset = prepare_data(open_run(str(second))[1])
    assert dataset.spec.input_names == Predictor(run).spec.input_names
    assert dataset.spec.high[dataset.spec.feature_names.index("income")] < 100
    assert dataset.spec.categories()[0].values == ["=Köln", "Oslo", "Rome"]
    assert set(dataset.splits["validation"].metadata["rows"]) == set(range(650)) - {2}
    assert all(set(chain.metadata["rows"]) >= set(range(650, 690)) for chain in dataset.chains)
    with pytest.warns(UserWarning, match="649 of 689"):
        last = audit(second).groupby("file")["row"].max()
    assert {Path(name).name: row for name, row in last.items()} == {
        "loans.csv": 599,
        "more.parquet": 49,
    }


def test_pack_holds_out_no_chosen_row_and_names_the_file_of_a_mistake(run, tmp_path):
    chosen = labelled_choice(run, tmp_path).iloc[:, ::-1]
    chosen.to_csv(file := tmp_path / "next.csv", index=False)
    pack = ["pack", run.parent / "loans.csv", file, "--target", "repaid", "--out"]
    command(*pack, tmp_path / "packed")
    splits = Dataset.open(Location.of(tmp_path / "packed")).splits
    assert [int((shards.metadata["rows"] >= 600).sum()) for shards in splits.values()] == [40, 0, 0]
    assert splits["test"].examples == 60
    for wrong, words in (
        (chosen.drop(columns="income"), "next.csv has no column 'income'"),
        (chosen.assign(income=["1e999", *chosen["income"][1:]]), "next.csv, line 2: .*infinite"),
    ):
        wrong.to_csv(file, index=False)
        with pytest.raises(SwagError, match=words):
            command(*pack, tmp_path / "other")


@pytest.mark.long
def test_photos_go_from_select_back_to_fit_and_on_to_audit_and_monitor(tmp_path):
    (x, y), names = image_arrays(150, 0), ["ant", "bee", "cat"]
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        (folder := tmp_path / ("pool" if index % 3 == 0 else f"photos/{names[label]}")).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image).resize((12, 12)).save(folder / f"{index}.png")
    shutil.copy(tmp_path / "photos/ant/1.png", tmp_path / "pool/trained.png")
    shutil.copy(tmp_path / "pool/0.png", tmp_path / "pool/twice.png")
    settings = [
        f"run.storage={tmp_path}/runs",
        "tracking.enabled=false",
        "model.backbone=null",
    ]
    settings += [*QUICK, "train.epochs=4", "train.batch_size=16", "model.name=mlp", "model.args={}"]
    command("fit", tmp_path / "photos", "--validation-size", 0, "--test-size", 0, *settings)
    with pytest.warns(UserWarning, match="only 50 different"):
        chosen = select(tmp_path / "runs/photos", tmp_path / "pool", 99, tmp_path / "next.csv")
    assert (
        list(chosen) == ["row", "file", "label"]
        and "data:image/png" in (tmp_path / "next.html").read_text()
    )
    chosen["label"] = [names[y[int(Path(file).stem)]].upper() for file in chosen["file"]][:30] + [
        ""
    ] * 20
    chosen.to_csv(tmp_path / "next.csv", index=False)
    command(
        "fit",
        tmp_path / "photos",
        tmp_path / "next.csv",
        "--validation-size",
        0,
        "--test-size",
        0,
        *settings,
    )
    with pytest.warns(UserWarning, match="100 of 130"):
        found = audit(tmp_path / "runs/photos+next", tmp_path / "audit.csv")
    assert [Path(file).parent.name for file in found["file"]] == found["label"].tolist()
    noise = np.random.default_rng(0).integers(256, size=(60, 3, 32, 32), dtype=np.uint8)
    checked = monitor(tmp_path / "runs/photos+next", noise, tmp_path / "drift.json")
    assert checked["drift"] and checked["estimated"]["accuracy"] is None


@pytest.mark.long
def test_beside_a_row_of_the_user_s_own_weights_and_time_chosen_rows_still_leak_nothing(tmp_path):
    table = loans(300, 0).assign(row=range(300), weight=2.0)
    table.to_csv(first := tmp_path / "first.csv", index=False)
    options = ["--time", "day", "--weight", "weight"]
    labelled_choice(fit(tmp_path, first, *options), tmp_path).to_csv(
        tmp_path / "next.csv", index=False
    )
    dataset = prepare_data(
        open_run(str(fit(tmp_path, first, tmp_path / "next.csv", *options, name="second")))[1]
    )
    scored = dataset.splits["validation"].metadata
    assert "row" not in dataset.spec.input_names and scored["rows"].max() < 300
    for chain in set(scored["folds"]):
        assert (
            dataset.chains[chain].metadata["times"].max()
            < scored["times"][scored["folds"] == chain].min()
        )
    assert dataset.chains[-1].examples == 340 and set(dataset.chains[-1].metadata["weights"]) == {2}
    command(
        "pack",
        first,
        tmp_path / "next.csv",
        "--target",
        "repaid",
        *options,
        "--out",
        tmp_path / "packed",
    )
    train, validation, _ = Dataset.open(Location.of(tmp_path / "packed")).splits.values()
    assert train.metadata["times"].max() < validation.metadata["times"].min()


@pytest.mark.parametrize("suffix", [".html", ".csv"])
def test_a_choice_that_a_full_disk_cut_short_can_be_made_again(run, tmp_path, suffix):
    write = Location.write

    def unless_full(self, *arguments, **options):
        if self.name.endswith(suffix):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, *arguments, **options)

    with mock.patch.object(Location, "write", unless_full), pytest.raises(OSError, match="space"):
        select(run, loans(50, 1), 5, out=tmp_path / "next.csv")
    select(run, loans(50, 1), 5, out=tmp_path / "next.csv")
    assert len(pd.read_csv(tmp_path / "next.csv")) == 5

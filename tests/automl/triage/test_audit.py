import numpy as np
import pandas as pd
import pytest

from swag_dist import SwagError, audit
from tests.automl.triage.conftest import FLIPPED, fit
from tests.support.runs import command, houses


def test_wrong_labels_come_first_by_their_row_in_the_user_s_file(run, tmp_path):
    for _ in range(2):
        command("audit", run, "--out", out := tmp_path / "audit.csv")
    found, table = pd.read_csv(out), pd.read_csv(run.parent / "loans.csv")
    assert list(found) == ["row", "label", "suggested", "score", "suspect"] and len(found) == 599
    assert (
        set(FLIPPED) < set(found["row"][:15])
        and found["suspect"][0]
        and found["suspect"].sum() < 20
    )
    assert found["label"].tolist() == table["repaid"][found["row"]].tolist()
    assert "income 75" in (tmp_path / "audit.html").read_text()
    found.assign(label="yes").to_csv(out, index=False)
    for target, words in (
        (out, "would be lost"),
        (run / "report.csv", "would be replaced"),
    ):
        with pytest.raises(SwagError, match=words):
            audit(run, target)


@pytest.mark.long
def test_a_slipped_decimal_point_is_found_and_without_folds_it_says_what_it_covers(tmp_path):
    table = houses(400, 0, noise=10)
    table.loc[[5, 50], "price"] *= [10, 0.1]
    table.to_csv(tmp_path / "houses.csv", index=False)
    found = audit(
        fit(tmp_path, tmp_path / "houses.csv", target="price"), tmp_path / "audit.parquet"
    )
    assert sorted(found["row"][found["suspect"]]) == [5, 50]
    assert found["suggested"][0] == pytest.approx(found["label"][0] / 10, rel=0.2)
    other = fit(
        tmp_path,
        tmp_path / "houses.csv",
        more=["swag.mode=independent"],
        name="other",
        target="price",
    )
    with pytest.warns(UserWarning, match="only the 80 of 400"):
        assert len(audit(other)) == 80


def test_no_label_is_suspect_where_the_columns_say_nothing(tmp_path):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(400, 3)), columns=list("abc"))
    table["repaid"] = np.where(generator.random(400) < 0.12, "no", "yes")
    table.to_csv(tmp_path / "t.csv", index=False)
    with pytest.warns(UserWarning, match="can't tell which labels of no"):
        assert not audit(fit(tmp_path, tmp_path / "t.csv"))["suspect"].any()

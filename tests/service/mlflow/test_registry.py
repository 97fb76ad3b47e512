import pytest
from mlflow import MlflowClient

from swag_dist import Predictor, SwagError
from swag_dist.core.store.documents import read_json
from swag_dist.core.store.location import Location
from tests.support.runs import command, image_arrays, results_of, small


@pytest.mark.long
def test_a_registered_model_is_all_that_a_colleague_needs(images, tmp_path, monkeypatch, capsys):
    (tmp_path / "c.yaml").write_text(
        small(images, tmp_path, {"tracking.enabled": True}).model_dump_json()
    )
    for more in ([], ["tracking.register=digits"], ["tracking.register=digits"]):
        command("train", tmp_path / "c.yaml", "--no-ray", *more)
    client = MlflowClient(store := f"sqlite:///{tmp_path}/mlflow.db", store)
    (version,) = client.search_model_versions("name = 'digits'")
    results = results_of(tmp_path / "run")
    assert "Model      models:/digits/1" in capsys.readouterr().out
    assert version.tags["verdict"] == results["verdict"]["sentence"]
    assert float(version.tags["test.nll"]) == results["test"][results["default_method"]]["nll"]
    client.set_registered_model_alias("digits", "best", 1)

    x, run_id = (
        image_arrays(5, 3)[0],
        read_json(Location.of(tmp_path / "run/mlflow.json"))["run_id"],
    )
    expected = Predictor(tmp_path / "run").predict(x)
    Location.of(tmp_path / "run").delete()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.raises(SwagError, match="Set MLFLOW_TRACKING_URI"):
        Predictor("models:/digits@best")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    for name in ("models:/digits@best", "models:/digits/1", f"runs:/{run_id}"):
        assert Predictor(name).predict(x).equals(expected)
    command("inspect", "models:/digits@best")
    command("compare", "models:/digits@best", f"runs:/{run_id}")
    command("predict", "models:/digits@best", images, "--out", tmp_path / "p.csv")
    assert "Wrote 301 predictions" in capsys.readouterr().out
    for name, words in (
        ("models:/digits@worst", "worst"),
        ("models:/digits/7", "version=7"),
        ("models:/digits", "should be models:/NAME@alias"),
        ("runs:/abc", "abc"),
    ):
        with pytest.raises(SwagError, match=words):
            Predictor(name)
    with pytest.raises(SwagError, match="only its model"):
        command("evaluate", "models:/digits/1", "--data", images, "--recalibrate", "--replace")

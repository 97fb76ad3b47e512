import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from swag_dist import Predictor, SwagError
from swag_dist.core.store.location import Location
from swag_dist.core.store.predictor import read_predictor
from swag_dist.inference.prediction.output import write_predictions
from swag_dist.service.mlflow.logged_model import pip_requirements
from tests.support import environments
from tests.support.runs import ROOT, cli, command, houses, results_of
from tests.support.servers import free_port, serving

pytestmark = pytest.mark.long

QUICK = ["train.epochs=8", "swag.start_epoch=4", "evaluate.num_samples=4", "--no-ray"]
SETTINGS = {"train": QUICK, "fit": ["evaluate.num_samples=5"]}


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    """A folder in which the guide's commands have run, and the training data is gone."""
    folder = tmp_path_factory.mktemp("guide")
    houses(400, 0).to_csv(folder / "houses.csv", index=False)
    houses(60, 1).to_csv(folder / "houses-test.csv", index=False)
    houses(5, 2).drop(columns="price").to_csv(folder / "new-houses.csv", index=False)
    generator = np.random.default_rng(0)
    for name, shade in (("photos/dark", 80), ("photos/light", 170), ("new-photos", 170)):
        (folder / name).mkdir(parents=True)
        for index in range(40):
            pixels = generator.normal(shade, 30, (20, 24 + index, 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.jpg")
    page = "".join((ROOT / f"docs/guides/{n}.md").read_text() for n in ("your-data", "own-model"))
    for name, body in re.findall(r"```\w+\n# (\w+\.(?:py|yaml))\n(.*?)```", page, re.DOTALL):
        (folder / name).write_text(body)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
            for words in (
                shlex.split(line) for line in block.splitlines() if line.startswith("swag-dist")
            ):
                command(*words[1:], *SETTINGS.get(words[1], []))
    for name in ("houses-packed", "photos-packed", "photos"):
        shutil.rmtree(folder / name)
    for name in ("houses.csv", "my_model.py"):
        (folder / name).unlink()
    return folder


def test_the_guide_ends_in_sound_predictions(guide):
    prices, photos = pd.read_csv(guide / "prices.csv"), pd.read_parquet(guide / "photos.parquet")
    assert list(prices["id"]) == list(houses(5, 2)["id"])
    assert (prices["mean"] - houses(5, 2)["price"]).abs().max() < 120
    assert np.allclose(prices["total_uncertainty"], prices["std"] ** 2)
    assert set(photos["label"]) == {"light"} and photos["file"][0].endswith("0.jpg")


def test_a_new_process_without_the_data_or_ray_reproduces_the_test_rmse(guide, tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    cli(
        "predict",
        "runs/tested",
        "houses-test.csv",
        "--out",
        tmp_path / "p.parquet",
        cwd=guide,
        env=env,
    )
    frame = pd.read_parquet(tmp_path / "p.parquet")
    rmse = np.sqrt(np.mean((frame["mean"] - houses(60, 1)["price"]) ** 2))
    results = results_of(guide / "runs/tested")
    assert rmse == pytest.approx(results["test"][results["default_method"]]["rmse"], rel=1e-5)


def test_a_result_depends_on_neither_its_batch_nor_the_form_of_the_table(guide, tmp_path):
    predictor, rows = Predictor(guide / "runs/houses", method="swag"), houses(20, 3)
    whole = predictor.predict(rows)
    other = rows[["city", "area"]].rename(columns=str.upper).assign(CITY=rows["city"].str.lower())
    other.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    pd.testing.assert_frame_equal(predictor.predict(tmp_path / "t.csv"), whole)
    pd.testing.assert_frame_equal(
        predictor.predict(rows[7:8]), whole[7:8].reset_index(drop=True), rtol=1e-4
    )
    assert list(predictor.predict({"area": [50] * 2, "city": ["Olso", "Oslo"]})["unseen"]) == [
        True,
        False,
    ]
    with pytest.raises(SwagError, match="no column 'area'"):
        predictor.predict({"city": ["Oslo"]})
    images = Predictor(guide / "runs/photos", method="swag")
    files = sorted((guide / "new-photos").iterdir())
    alone = images.predict([Image.open(files[3])])["model_uncertainty"][0]
    assert alone == pytest.approx(images.predict(files)["model_uncertainty"][3], rel=1e-3, abs=1e-9)


def test_a_model_is_served_from_only_what_it_lists_and_answers_as_predict_does(
    guide, tmp_path, monkeypatch
):
    assert "MLFLOW_TRACKING_URI" not in os.environ  # as it was before the runs were logged
    note, port = json.loads((guide / "runs/houses/mlflow.json").read_text()), free_port()
    lists = {
        f"run_id: {note['run_id']}"
        in (file.parent / "MLmodel").read_text(): file.read_text().split()
        for file in (guide / "runs/mlartifacts").rglob("requirements.txt")
    }
    scripts = environments.only(lists[True], tmp_path / "env")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"MLFLOW_TRACKING_URI": note["uri"], "PATH": f"{scripts}:/usr/bin:/bin"}
    for absent in ("swag_dist", "ray"):
        assert subprocess.run(
            [scripts / "python", "-c", f"import {absent}"], env=env, cwd=tmp_path
        ).returncode
    monkeypatch.chdir(tmp_path)
    serve = [scripts / "mlflow", "models", "serve", "-m", f"runs:/{note['run_id']}/model"]
    rows = houses(4, 3)[["city", "area"]]
    with serving(
        [*serve, "--env-manager", "local", "--port", port], f"http://127.0.0.1:{port}/ping", env
    ):
        body = json.dumps({"dataframe_records": rows.to_dict("records")}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
        )
        answer = json.load(urllib.request.urlopen(request))["predictions"]
    pd.testing.assert_frame_equal(
        pd.DataFrame(answer), Predictor(guide / "runs/houses").predict(rows), rtol=1e-4
    )
    assert not list((guide / "runs/mlartifacts").rglob("*.pkl"))


def test_a_run_s_own_code_runs_only_when_trusted(guide, tmp_path):
    run = shutil.copytree(guide / "runs/own", tmp_path / "own")
    with open(run / "code/my_model.py", "a") as code:
        code.write(f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    predict = ["predict", run, guide / "new-houses.csv", "--out", tmp_path / "p.csv"]
    assert "--trust-code" in cli(*predict, fails=True)
    assert "--trust-code" in cli("evaluate", run, fails=True)
    assert "my_model:build" in cli("inspect", run)
    assert not (tmp_path / "ran").exists()
    cli(*predict, "--trust-code")
    assert (tmp_path / "ran").exists() and len(pd.read_csv(tmp_path / "p.csv")) == 5


def test_code_in_a_run_with_a_built_in_model_is_never_on_the_path(tmp_path):
    fixture = ROOT / "tests/formats/v1"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    (run / "code").mkdir()
    command("evaluate", run, f"data.source={fixture / 'data'}", "--no-ray")
    with pytest.raises(SwagError, match="trained on uint8 from 0 to 255"):
        Predictor(run).predict(np.zeros((2, 6, 6)))
    assert str(run / "code") not in sys.path


def test_two_runs_with_modules_of_one_name_each_use_their_own(guide, tmp_path):
    other = shutil.copytree(guide / "runs/own", tmp_path / "own")
    (other / "code/my_model.py").write_text(
        (other / "code/my_model.py").read_text().replace("Tanh", "Softsign")
    )
    a, b, c = (
        Predictor(run, trust_code=True).predict(houses(3, 0))["mean"]
        for run in (guide / "runs/own", other, guide / "runs/own")
    )
    assert list(a) == list(c) != list(b)


OWN_TASK = """
import torch
from swag_dist import Task

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.unused = torch.nn.Linear(3, 1), torch.nn.Linear(1, 1)
    def forward(self, features, exposure):
        return self.layer(features)[:, 0] + exposure.log()

class Counts(Task):
    def loss(self, output, batch):
        return (output.exp() - batch["y"] * output).mean()
    def statistics(self, output):
        return output.exp()[:, None]
    def nll(self, averaged, targets):
        return -torch.distributions.Poisson(averaged[:, 0]).log_prob(targets)
"""


def test_a_user_s_task_with_dict_batches_trains_under_torchrun(tmp_path):
    import subprocess

    generator = np.random.default_rng(0)
    features, exposure = generator.normal(size=(600, 3)), generator.uniform(1, 5, 600)
    rate = exposure * np.exp(0.5 * features[:, 0])
    np.savez(tmp_path / "a.npz", features=features, exposure=exposure, y=generator.poisson(rate))
    command("pack", tmp_path / "a.npz", "--task", "regression", "--out", tmp_path / "packed")
    (tmp_path / "counts.py").write_text(OWN_TASK)
    (tmp_path / "c.yaml").write_text(
        "data: {source: packed}\nmodel: counts:Net\ntask: counts:Counts\n"
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    settings = ["train.batch_size=32", "train.lr=0.01", "tracking.enabled=false", *QUICK]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [*torchrun, "-m", "swag_dist", "train", "c.yaml", *settings],
        cwd=tmp_path,
        env=env,
        check=True,
    )
    frame = Predictor(tmp_path / "runs/c", trust_code=True).predict(
        {"features": features, "exposure": exposure}
    )
    assert np.median(np.abs(frame["output_0"] / rate - 1)) < 0.1


@pytest.mark.ray
def test_ray_data_gives_the_same_predictions_in_order(guide, tmp_path):
    rows = houses(20_000, 4)
    rows.to_parquet(tmp_path / "in.parquet")
    cli(
        "predict",
        guide / "runs/houses",
        tmp_path / "in.parquet",
        "--out",
        tmp_path / "p.parquet",
        "--workers",
        1,
        "--keep",
        "id",
    )
    frame = pd.read_parquet(tmp_path / "p.parquet")
    assert list(frame["id"]) == list(rows["id"])
    assert np.allclose(
        frame["mean"], Predictor(guide / "runs/houses").predict(rows)["mean"], rtol=1e-5
    )


def test_text_stays_text_in_a_spreadsheet_and_a_failure_keeps_the_old_file(tmp_path):
    frame = pd.DataFrame({"=h": ["=1+1", "@x", "-3", "plain"], "mean": [-1.0, 2, 3, 4]})
    write_predictions([frame], out := Location.of(tmp_path / "p.csv"))

    def failing():
        yield frame[:1]
        raise SwagError("late")

    with pytest.raises(SwagError):
        write_predictions(failing(), out)
    assert (tmp_path / "p.csv").read_text().split() == [
        "'=h,mean",
        "'=1+1,-1.0",
        "'@x,2.0",
        "-3,3.0",
        "plain,4.0",
    ]
    assert len(list(tmp_path.iterdir())) == 1


def test_one_predictor_gives_the_same_answers_on_many_threads(guide):
    predictor = Predictor(guide / "runs/houses", method="swag")
    tables = [houses(300, seed) for seed in range(40)]
    expected = [predictor.predict(table) for table in tables]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(pd.DataFrame.equals, pool.map(predictor.predict, tables), expected))


def test_a_logged_model_takes_its_training_table_as_pandas_reads_it(tmp_path, monkeypatch):
    import mlflow
    from mlflow.pyfunc import scoring_server

    monkeypatch.chdir(tmp_path)
    table = houses(1200, 0).drop(columns="id")
    table.assign(
        rooms=table["area"].astype(int), sunny=table["area"] > 99, zone=table.index % 3
    ).to_csv("h.csv", index=False)
    command("pack", "h.csv", "--target", "price", "--categorical", "zone", "--out", "packed")
    command("train", "tabular-regression", "evaluate.max_passes=3", *QUICK)
    model = mlflow.pyfunc.load_model(str(next(Path("runs/mlartifacts").rglob("MLmodel")).parent))
    expected = Predictor("runs/tabular-regression").predict("h.csv")
    pd.testing.assert_frame_equal(model.predict(pd.read_csv("h.csv")), expected)
    pd.testing.assert_frame_equal(
        model.predict(pd.read_csv("h.csv").rename(columns=str.upper)), expected
    )
    schema = model.metadata.get_input_schema()
    assert schema.input_names()[:2] == ["area", "city"]  # Unity Catalog needs a schema
    as_text = pd.read_csv("h.csv", dtype=str).head(3).to_dict("list")
    assert list(model.predict(as_text)["mean"]) == pytest.approx(list(expected["mean"][:3]))
    rows = [
        {"area": 80, "city": None, "rooms": "80", "sunny": False, "zone": 1, "other": 0},
        {"area": None, "city": "Oslo", "rooms": 100.0, "sunny": True, "zone": "2", "other": 0},
    ]
    wanted = list(Predictor("runs/tabular-regression").predict(rows)["mean"])
    for form in ("dataframe_records", "inputs"):
        body = json.dumps({form: rows})
        answer = scoring_server.invocations(body, "application/json", model, schema).response
        assert [row["mean"] for row in json.loads(answer)["predictions"]] == pytest.approx(wanted)
    answer = scoring_server.invocations(
        Path("h.csv").read_text(), "text/csv", model, schema
    ).response
    assert [row["mean"] for row in json.loads(answer)["predictions"]] == pytest.approx(
        list(expected["mean"])
    )
    asked = model.predict(pd.read_csv("h.csv"), params={"method": "swag_cascade", "max_error": 500})
    cascade = Predictor("runs/tabular-regression", method="swag_cascade")
    pd.testing.assert_frame_equal(asked, cascade.predict("h.csv", max_error=500))
    with pytest.raises(mlflow.MlflowException, match="Row 1") as refusal:
        model.predict(pd.read_csv("h.csv").assign(area=1e41))
    assert refusal.value.get_http_status_code() == 400


def test_a_logged_model_lists_what_the_user_s_model_imports(guide, tmp_path):
    (tmp_path / "net.py").write_text(
        "import json, helper\nfrom torchmetrics.text import WordErrorRate"
    )
    (tmp_path / "helper.py").write_text("import torch, swag_dist")
    record = read_predictor(Location.of(guide / "runs/houses/predictor"))
    plain, custom = (
        pip_requirements(record.model_copy(update={"model": {"name": name}}), folder)
        for name, folder in (("mlp", tmp_path / "none"), ("optuna.nets:Net", tmp_path))
    )
    assert [line.split("==")[0] for line in custom if line not in plain] == [
        "optuna",
        "torchmetrics",
    ]
    assert not any("+" in line or "swag" in line for line in custom)

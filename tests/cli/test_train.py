import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from mlflow import MlflowClient

from swag_dist import Posterior, Predictor, SwagError
from swag_dist.core.store.lease import lease
from swag_dist.core.store.location import Location
from tests.support.runs import ROOT, cli, command, results_of


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo, run on an embedded Ray from an installed wheel, outside the checkout."""
    folder = tmp_path_factory.mktemp("demo")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder],
        cwd=ROOT,
        check=True,
    )
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    env = os.environ | {"PYTHONPATH": str(folder / "site")}
    where = subprocess.check_output(
        [sys.executable, "-c", "import swag_dist; print(swag_dist.__file__)"], cwd=folder, env=env
    )
    assert where.startswith(bytes(folder))
    cli("examples", "digits", "--out", "mine", cwd=folder, env=env)
    return folder / "runs/digits", cli("train", "mine/digits.yaml", cwd=folder, env=env)


pytestmark = [pytest.mark.ray, pytest.mark.long]


def test_the_demo_prints_plain_lines_a_table_and_where_things_are(demo):
    run, output = demo
    assert results_of(run)["test"]["swag"]["accuracy"] > 0.95
    assert Posterior.load(run / "posterior").count == 20
    for text in (
        "2 workers",
        "epoch 30/30",
        "Right for 9",
        results_of(run)["verdict"]["brief"],
        str(run / "report.html"),
    ):
        assert text in output
    assert not any(noise in output for noise in ("\x1b", "pid=", "INFO", "WARNING"))


def test_mlflow_has_one_run_with_config_versions_curves_results_and_a_pointer(demo):
    run, _ = demo
    client = MlflowClient(f"sqlite:///{run.parent}/mlflow.db")
    tracked = client.get_run(json.loads((run / "mlflow.json").read_text())["run_id"])
    assert tracked.info.status == "FINISHED" and tracked.data.params["swag.max_rank"] == "20"
    assert (
        tracked.data.tags["swag_dist.posterior"] == str(run / "posterior")
        and tracked.data.tags["version.torch"]
    )
    assert tracked.data.metrics["test.swag.nll"] == results_of(run)["test"]["swag"]["nll"]
    assert "diagnostics.variance_within" in tracked.data.metrics
    assert [
        m.step for m in client.get_metric_history(tracked.info.run_id, "epoch/train_loss")
    ] == list(range(1, 31))
    assert {"report.html", "figures"} <= {
        file.path for file in client.list_artifacts(tracked.info.run_id)
    }


def test_the_same_command_finds_it_finished_and_another_config_is_refused(demo, capsys):
    run, _ = demo
    before = (run / "results.json").read_bytes(), (run / "config.yaml").read_bytes()
    with pytest.raises(SwagError, match=r"train\.lr was 0\.\d+, not 0\.5.*another run\.name"):
        command("train", "digits", f"run.storage={run.parent}", "train.lr=0.5")
    with pytest.raises(SwagError, match="swag-dist evaluate"):
        command("train", "digits", f"run.storage={run.parent}", "evaluate.scale=0.1")
    command("train", "digits", f"run.storage={run.parent}")
    assert "already finished" in capsys.readouterr().out
    assert before == ((run / "results.json").read_bytes(), (run / "config.yaml").read_bytes())


def test_evaluate_repeats_a_moved_run_and_keeps_its_results(demo, tmp_path, capsys):
    run = shutil.copytree(demo[0], tmp_path / "moved")
    command("evaluate", run, "--no-ray")
    command("evaluate", run, "--no-ray", "evaluate.scale=20", "tracking.enabled=false")
    first, same, other = (
        results_of(f)["test"]["swag"]["nll"]
        for f in (run, run / "evaluations/1", run / "evaluations/2")
    )
    assert first == results_of(demo[0])["test"]["swag"]["nll"] == pytest.approx(same, abs=1e-6)
    assert abs(other - first) > 1e-3
    with pytest.raises(SwagError, match=r"train\.lr was fixed by training"):
        command("evaluate", run, "train.lr=1")
    command("inspect", run)
    assert "20 iterates, rank 20" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.args.hidden=[400000, 400000]"], "Each worker needs .* GB of memory"),
        (
            ["scaling.device=cuda", "scaling.workers=20", "scaling.cpus_per_worker=0.01"],
            "needs 20 GPUs",
        ),
        (["train.batch_size=5000"], "only 1197 training examples"),
        (["swag.parameters=[tail]"], "'tail' matches no"),
        (["data.source=digit"], "Did you mean 'digits'"),
    ],
)
def test_an_impossible_plan_is_named_before_ray_starts(tmp_path, overrides, message, capsys):
    with pytest.raises(SwagError, match=message):
        command("train", "digits", f"run.storage={tmp_path}", *overrides)
    assert "Ray" not in capsys.readouterr().out and not (tmp_path / "digits").exists()


def test_two_jobs_cannot_write_one_run(tmp_path):
    with lease(Location.of(tmp_path / "digits")), pytest.raises(SwagError, match="Another job"):
        command("train", "digits", f"run.storage={tmp_path}", "--no-ray")


def test_four_processes_can_open_a_fresh_mlflow_store_together(tmp_path):
    code = (
        "import sys; from swag_dist.training.config.load import load_config;"
        "from swag_dist.service.mlflow.client import Store;"
        f"Store(load_config('digits', ['run.storage={tmp_path}'])).run(sys.argv[1], 'name')"
    )
    processes = [subprocess.Popen([sys.executable, "-c", code, f"key{i}"]) for i in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert len(MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").search_runs(["1"])) == 4


def test_the_demo_shows_sure_and_unsure_predictions_as_predict_gives_them(tmp_path, capsys):
    short = ["train.epochs=6", "swag.start_epoch=2", "baselines.methods=[]", "evaluate.scales=[]"]
    command(
        "train", "demo", f"run.storage={tmp_path}", *short, "tracking.enabled=false", "--no-ray"
    )
    assert "The surest and the least sure" in capsys.readouterr().out
    assert "runner-up" in (tmp_path / "demo/report.html").read_text()
    shown = results_of(tmp_path / "demo")["predictions"]
    frame = Predictor(tmp_path / "demo").predict(next(tmp_path.glob("_data/digits-*")))
    ranked = frame.sort_values("confidence", ascending=False)
    for example, (row, predicted) in zip(
        shown, ranked.iloc[[0, 1, 2, -3, -2, -1]].iterrows(), strict=True
    ):
        assert (example["row"], example["target"], example["labels"][0]) == (
            row,
            predicted["target"],
            predicted["label"],
        )
        assert example["probabilities"][0] == pytest.approx(predicted["confidence"], abs=1e-5)

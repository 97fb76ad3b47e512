"""The workload of graphs. Those that need timm or transformers are in tests/extras."""

import numpy as np
import pandas as pd
import pytest
import torch

from swag_dist import Predictor, SwagError
from swag_dist.training.config.stored import folder_of
from tests.support import workloads
from tests.support.ranks import on_ranks
from tests.support.runs import command, complete, results_of
from tests.support.workloads import WORKLOADS, workload

SHORT = [
    "data.args.size=300",
    "train.epochs=4",
    "evaluate.num_samples=3",
    "evaluate.batchnorm_examples=64",
]


@pytest.mark.parametrize("name", ["images", "lora", "graphs"])
def test_a_workload_moves_in_at_most_25_lines(name):
    assert workloads.lines_of_glue(name) <= 25
    assert "swag" not in (WORKLOADS / f"{name}.py").read_text()


def test_the_losses_are_the_script_s(tmp_path):
    workloads.assert_the_script_s_losses(
        "graphs", workload("graphs", tmp_path, "data.loader_threads=0")
    )


@pytest.mark.long
def test_a_killed_job_resumes_exactly_and_also_on_two_workers(tmp_path):
    workloads.assert_resumes("graphs", tmp_path, ["train.epochs=4"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    storage = tmp_path_factory.mktemp("graphs")
    settings = [*SHORT, "train.accumulate=2", f"run.storage={storage}", "tracking.enabled=false"]
    command("train", WORKLOADS / "graphs.yaml", *settings, "--no-ray")
    return storage / "graphs"


def test_the_loss_s_terms_are_logged(run):
    history = pd.read_json(run / "history.json")
    assert np.allclose(history.train_loss, history.train_loss_kind + history.train_loss_degree)


def test_a_dataset_a_batch_and_a_function_get_the_predictions_that_were_scored(run, tmp_path):
    predictor, results = Predictor(run, trust_code=True), results_of(run)
    import graphs

    test = graphs.datasets(300)["test"]
    whole, labels = predictor.predict(test), [test[row]["label"] for row in range(100)]
    chances = [whole[f"probability_{label}"][row] for row, label in enumerate(labels)]
    assert -np.log(chances).mean() == pytest.approx(
        results["test"][predictor.method]["nll"], rel=1e-5
    )
    batch = graphs.collate([test[row] for row in range(7)])
    del batch.y, batch.degree
    pd.testing.assert_frame_equal(predictor.predict(batch), whole[:7], atol=1e-5)
    command("predict", run, "graphs:datasets", "--out", tmp_path / "out.parquet", "--trust-code")
    assert np.allclose(pd.read_parquet(tmp_path / "out.parquet").confidence, whole.confidence)
    command("evaluate", run, "--data", "graphs:datasets", "--trust-code")
    assert results_of(run / "evaluations/1")["test"]["swag"] == pytest.approx(
        results["test"]["swag"], rel=1e-5
    )
    command("evaluate", run, "--data", "graphs:datasets", "--recalibrate", "--trust-code")
    assert results_of(run / "evaluations/2")["data"]["examples"] == {"validation": 50, "test": 50}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["serve"], "Serving needs a model whose inputs are tensors"),
        (["export", "--out", "a.onnx"], "An ONNX graph needs a model whose inputs are tensors"),
        (["predict", WORKLOADS / "README.md", "--out", "a.csv"], "module:function"),
    ],
)
def test_what_ragged_inputs_rule_out_is_refused_by_name(run, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SwagError, match=message):
        command(words[0], run, *words[1:], "--trust-code")


WITHOUT_US = """
import graphs, safetensors.torch, torch
model, test, outputs = graphs.GraphNet().eval(), graphs.datasets(300)["test"], []
for file in sys.argv[2:]:
    model.load_state_dict(safetensors.torch.load_file(file))
    outputs.append(model(graphs.collate([test[row] for row in range(100)]))[0].softmax(1).detach())
torch.save(outputs, sys.argv[1])
"""


@pytest.mark.long
def test_exported_weights_and_draws_give_the_methods_outputs_without_swag_dist(run, tmp_path):
    command(
        "export",
        run,
        "--out",
        tmp_path / "w.safetensors",
        "--draws",
        3,
        "--method",
        "swag",
        "--trust-code",
    )
    files = [tmp_path / f"w{end}.safetensors" for end in ("", "-draw-0", "-draw-1", "-draw-2")]
    workloads.run_without_swag_dist(WITHOUT_US, tmp_path / "outputs.pt", *files)
    mean, *draws = torch.load(tmp_path / "outputs.pt")
    for method, found in (("swa", mean), ("swag", sum(draws) / 3)):
        predictor = Predictor(run, method=method, trust_code=True)
        import graphs

        expected = predictor.predict(graphs.datasets(300)["test"]).filter(like="probability_")
        assert np.abs(expected.to_numpy() - found.numpy()).max() < 1e-5


def scored(storage, overrides):
    config = workload("graphs", storage, *SHORT, *overrides)
    return complete(config), str(folder_of(config).root)


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides",
    [
        ["scaling.sharding=fsdp"],
        ["swag.chains=2"],
        [
            "baselines.methods=[sgd,deep_ensemble,sgld,mc_dropout,swa_dropout,sgd_iterates]",
            "baselines.ensemble_size=2",
        ],
        ["evaluate.max_passes=2", "evaluate.geometry=3", "evaluate.examples=2"],
    ],
    ids=["fsdp", "chains", "baselines", "cascade"],
)
def test_two_workers_train_and_score_ragged_batches(tmp_path, overrides):
    (results, _), _ = on_ranks(2, scored, tmp_path, overrides)
    assert not results["failures"]
    assert all(0 < metrics["nll"] < 3 for metrics in results["test"].values())

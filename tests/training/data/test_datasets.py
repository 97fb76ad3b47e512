"""A user's own torch Datasets, from their batches to the predictions."""

import multiprocessing
import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import default_collate

from swag_dist import Posterior, Predictor, SwagError
from swag_dist.service.jobs.plan import make_plan
from swag_dist.training.config.load import change
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.datasets import module
from swag_dist.training.data.datasets.source import forget_datasets
from swag_dist.training.sources import open_data
from tests.support import lab
from tests.support.ranks import on_ranks
from tests.support.runs import command, complete, on_datasets, trainer

LAB = "tests.support.lab"


@pytest.fixture
def in_processes(monkeypatch):
    """Even these quick Datasets are read in loader processes."""
    monkeypatch.setattr(module, "WORTH_PROCESSES", 0)


def faulty(kind):
    return {"data.source": f"{LAB}:faulty", "data.args": {"kind": kind}}


def with_targets(kind):
    return {"data.source": f"{LAB}:with_targets", "data.args": {"kind": kind}}


def predictor_of(config, **options):
    return Predictor(folder_of(config).root.uri, trust_code=True, **options)


@pytest.mark.parametrize(
    ("form", "changes", "without_targets"),
    [
        ("pair", {}, lambda batch: batch[0]),
        ("pair", {"model": {"name": "mlp", "args": {"hidden": [8]}}}, lambda batch: batch[:1]),
        ("pair", {"data.collate": f"{LAB}:mixed"}, lambda batch: batch[0].numpy()),
        ("two inputs", {"model.name": f"{LAB}:Halves"}, lambda batch: batch[:2]),
        (
            "dict",
            {"model.name": f"{LAB}:Halves"},
            lambda batch: {key: batch[key] for key in ("left", "right")},
        ),
        ("one key", {}, lambda batch: {"features": batch["features"]}),
        ("nested", {"model.name": f"{LAB}:Nested"}, lambda batch: batch[0]),
        ("two targets", {"task": f"{LAB}:WithSum"}, lambda batch: batch[0].tolist()),
    ],
)
def test_a_batch_of_any_form_trains_and_is_predicted_without_its_targets(
    tmp_path, form, changes, without_targets
):
    config = on_datasets(tmp_path, {"data.args.form": form} | changes)
    results, test = complete(config), lab.load(form)["test"]
    assert results["test"]["swag"]["accuracy"] > 0.85 and results["data"]["classes"] == [
        "low",
        "high",
    ]
    predictor = predictor_of(config, method="swag")
    whole = predictor.predict(test)
    assert ((whole.label == "high") == (test.x[:, 0] > 0).numpy()).mean() == results["test"][
        "swag"
    ]["accuracy"]
    batch = default_collate([test[row] for row in range(5)])
    for given in (batch, without_targets(batch)):
        pd.testing.assert_frame_equal(predictor.predict(given), whole[:5], atol=1e-5)


@pytest.mark.automl
def test_the_commands_for_packed_data_refuse_such_a_run(tmp_path):
    complete(on_datasets(tmp_path))
    for words in (["audit"], ["select", f"{LAB}:load", "--count", 1], ["monitor", f"{LAB}:load"]):
        out = tmp_path / ("out.json" if words[0] == "monitor" else "out.csv")
        with pytest.raises(SwagError, match="packed data"):
            command(words[0], tmp_path / "run", *words[1:], "--out", out, "--trust-code")


def test_a_dataset_to_predict_needs_no_targets(tmp_path):
    complete(config := on_datasets(tmp_path))
    with_them, without = (
        predictor_of(config).predict(lab.load(form)["test"]) for form in ("pair", "unlabelled")
    )
    pd.testing.assert_frame_equal(with_them, without)


def test_a_model_of_one_number_is_trained_on_squared_errors_and_gets_intervals_that_hold(tmp_path):
    settings = {
        "data.args": {"form": "number", "size": 800},
        "model": {"name": f"{LAB}:linear", "args": {"outputs": 1}},
    }
    results = complete(config := on_datasets(tmp_path, settings | {"train.lr": 0.02}))
    scores, history = results["test"]["swag"], pd.read_json(tmp_path / "run/history.json")
    assert scores["coverage_95"] > 0.92 and scores["rmse"] < 0.3
    assert history.train_loss.iloc[-1] == pytest.approx(scores["rmse"] ** 2, rel=0.3)
    frame = predictor_of(config, method="swa").predict(lab.load("number")["test"])
    assert frame["std"][0] == pytest.approx(scores["rmse"], rel=0.15)


def test_rows_of_zeros_and_ones_are_labels(tmp_path):
    results = complete(on_datasets(tmp_path, {"data.args.form": "labels", "model.args.outputs": 3}))
    assert results["data"]["classes"] == ["0", "1", "2"] and results["test"]["swag"]["nll"] < 1.2


@pytest.mark.parametrize(
    ("changes", "task", "outputs"),
    [
        (with_targets("counts") | {"model.args.outputs": 1}, "regression", 1),
        (with_targets("labels"), "multilabel", 2),
        ({"data.args.form": "number", "model": {"name": f"{LAB}:told"}}, "regression", 1),
        ({"data.args.form": "number", "model": {"name": f"{LAB}:Tupled"}}, "regression", 2),
    ],
)
def test_rare_targets_count_for_the_task_and_a_user_s_model_works_in_their_units(
    tmp_path, changes, task, outputs
):
    job = trainer(config := on_datasets(tmp_path, changes))
    spec = open_data(config).spec
    assert (spec.task, spec.target_mean, spec.target_std) == (task, 0, 1)
    assert len(list(job.model.parameters())[-1]) == outputs


@pytest.mark.parametrize(
    "changes",
    [
        {"model": {"name": f"{LAB}:Tupled"}},
        {"task": f"{LAB}:Weighted", "train.precision": "bf16"},
        {"data.source": f"{LAB}:crops", "model.name": f"{LAB}:pixelwise", "train.lr": 0.2},
        {
            "data.source": f"{LAB}:sentences",
            "data.collate": f"{LAB}:padded",
            "model.name": f"{LAB}:bigram",
            "train.lr": 5.0,
        },
    ],
    ids=["logits and None", "a weighted loss in bf16", "masks cropped in training", "next tokens"],
)
def test_other_usual_code_trains_and_is_scored(tmp_path, changes):
    results = complete(on_datasets(tmp_path, changes))
    scores = results["validation"]["swag"]
    assert scores.get("accuracy", scores.get("miou")) > 0.85 and not results["failures"]


def test_the_job_says_how_it_reads_a_batch(tmp_path):
    data = open_data(
        on_datasets(tmp_path, {"data.args.form": "dict", "model.name": f"{LAB}:Halves"})
    )
    assert data.remarks[0].endswith(
        "model(left=batch['left'], right=batch['right']), and the target is batch['label']."
    )


def epoch_of(data, seed, replica=0, replicas=1, first_step=0):
    return torch.stack(
        [batch["x"] for batch in data.epoch(seed, 16, replica, replicas, first_step)]
    )


def test_augmentation_depends_only_on_the_example_and_the_epoch(tmp_path, in_processes):
    data = open_data(config := on_datasets(tmp_path, {"data.args.augment": True}))
    state, whole = torch.get_rng_state(), epoch_of(data, 1)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(
        whole, epoch_of(data.with_config(change(config, {"data.loader_threads": 2})), 1)
    )
    assert torch.equal(whole[3:], epoch_of(data, 1, first_step=3))
    assert torch.equal(whole, torch.cat([epoch_of(data, 1, replica, 3) for replica in range(3)], 1))
    values = torch.cat([whole, epoch_of(data, 2), lab.load()["train"].x.view(10, 16, 4)]).flatten(
        0, 1
    )
    assert len(values.unique(dim=0)) == 3 * 160


def held_out(data, split="validation"):
    return torch.cat([batch["x"] for batch in data.ordered(split).batches(0, data.sizes[split])])


def rows_of(x):
    return set(map(tuple, x.tolist()))


def test_validation_examples_are_held_out_with_the_test_set_s_transform(tmp_path):
    data = open_data(
        on_datasets(tmp_path, {"data.args": {"augment": True, "splits": ["train", "test"]}})
    )
    assert data.sizes == {"train": 144, "validation": 16, "test": 160}
    assert rows_of(held_out(data)) | rows_of(held_out(data, "train")) == rows_of(
        lab.load()["train"].x
    )


def test_folds_score_each_example_with_the_chain_that_left_it_out(tmp_path):
    config = on_datasets(
        tmp_path,
        {"swag.mode": "folds", "swag.chains": 2, "data.args.augment": True, "train.batch_size": 16},
    )
    data, results = open_data(config), complete(config)
    first, second = (data.of_chain(chain) for chain in range(2))
    assert (
        rows_of(held_out(first)) == rows_of(held_out(second, "train"))
        and len(held_out(first)) == 80
    )
    assert results["out_of_fold"] and results["validation"]["multiswag"]["accuracy"] > 0.8


def test_a_student_and_early_stopping_work(tmp_path):
    settings = {
        "distill.epochs": 2,
        "train.stop_early": True,
        "train.schedule": "constant",
        "train.epochs": 6,
    }
    results = complete(
        on_datasets(
            tmp_path, settings | {"train.optimizer": "torch.optim:RMSprop", "train.lr": 0.01}
        )
    )
    assert results["test"]["swag_distilled"]["accuracy"] > 0.85


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (faulty("iterable"), "iterable Dataset.*data.transform"),
        (faulty("no length"), "has no length. Give Endless a __len__"),
        (faulty("loader"), "is a DataLoader"),
        (faulty("tuple"), "returns a tuple"),
        (faulty("val"), "Did you mean 'validation'"),
        (faulty("same"), "as the test set too"),
        ({"data.args": {"augment": True, "splits": ["train"]}}, 'would be augmented.*"validation"'),
        ({"data.args": {"splits": ["train"]}, "model.weights": "w.pt"}, "may have trained on"),
        ({"data.args.sise": 3}, "data.args.sise isn't an argument of load.*Did you mean 'size'"),
        ({"data.args.form": "ragged"}, "need a data.collate"),
        ({"data.args.form": "unlabelled"}, "has no target"),
        ({"data.args.form": "two targets"}, "which is the target"),
        ({"data.collate": f"{LAB}:shuffled"}, "Give it a parameter `training`"),
        (
            {"data.args.form": "two targets", "model.name": f"{LAB}:Masked"},
            "optional argument `mask`",
        ),
        ({"data.args.form": "two keys"}, "has the keys y, label"),
        (
            {"model": {"name": f"{LAB}:Tupled", "args": {"with_features": True}}},
            "returns a tuple of 2",
        ),
        (with_targets("other classes"), "test set .* has the classes high, but"),
        (with_targets("unknown"), "test set .* can't be scored as classification. A target is -1"),
        (with_targets("labels") | {"task": "classification"}, "several classes"),
        ({"data.validation": 0.2}, "returns a validation set"),
        ({"data.image_size": 32}, "^data.image_size applies to packed data and shards"),
        ({"data.augment.flip": True}, "data.augment applies"),
        ({"model.backbone": "resnet18"}, "model.backbone needs packed data"),
        ({"evaluate.shift": [0.1]}, "evaluate.shift takes only module:function"),
        ({"evaluate.ood": "digits"}, 'under "ood"'),
        (
            {"task": {"name": f"{LAB}:Noisy", "args": {"nois": 1}}},
            "task.args.nois isn't an argument",
        ),
    ],
)
def test_what_can_t_work_is_refused_before_training(tmp_path, changes, message):
    with pytest.raises(SwagError, match=message):
        config = on_datasets(tmp_path, changes)
        make_plan(config, open_data(config))


def test_an_error_in_a_loader_process_names_the_user_s_file_and_line_once(tmp_path, in_processes):
    with pytest.raises(SwagError) as caught:
        complete(on_datasets(tmp_path, faulty("broken") | {"data.loader_threads": 2}))
    assert re.fullmatch(
        r"The train set of \S+ failed with KeyError: .*mistake. \(lab.py, line \d+\)",
        str(caught.value),
    )


def test_a_dataset_is_pickled_only_where_processes_aren_t_forked(
    tmp_path, in_processes, monkeypatch
):
    data = open_data(on_datasets(tmp_path, faulty("lambda") | {"data.loader_threads": 2}))
    assert len(epoch_of(data, 0)) == 10
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "spawn")
    with pytest.raises(SwagError, match=r"can't be pickled.*data\.loader_threads=0"):
        epoch_of(data, 0)


def test_a_generator_that_we_can_t_seed_is_named_and_leaves_the_fingerprint_alone(tmp_path):
    first = open_data(config := on_datasets(tmp_path, faulty("own generator")))
    forget_datasets()
    assert (
        open_data(config).fingerprint == first.fingerprint
        and "a generator of its own" in first.warnings[0]
    )


def refusal_of(storage):
    with pytest.raises(SwagError) as caught:
        complete(on_datasets(storage, faulty("by process")))
    return str(caught.value)


def test_workers_with_other_data_are_refused(tmp_path):
    assert all(
        "returns another train set on rank 1" in said for said in on_ranks(2, refusal_of, tmp_path)
    )


def test_relative_paths_start_where_the_job_did_and_other_data_can_t_resume_it(tmp_path):
    (tmp_path / "size.txt").write_text("200")
    config = on_datasets(
        tmp_path, {"data.source": f"{LAB}:from_file", "data.folder": str(tmp_path)}
    )
    trainer(config).run()
    assert Posterior.load(tmp_path / "run/posterior").count == 5
    (tmp_path / "size.txt").write_text("201")
    forget_datasets()
    with pytest.raises(SwagError, match="training data has changed"):
        trainer(config).run()


def test_arrays_are_served_in_the_training_s_types(tmp_path):
    complete(
        config := on_datasets(tmp_path, {"data.args.form": "dict", "model.name": f"{LAB}:Halves"})
    )
    predictor = predictor_of(config)
    served = predictor.predict(predictor.spec.from_rows([{"left": [1, 0], "right": [0, 2]}]))
    given = predictor.predict({"left": torch.tensor([[1.0, 0]]), "right": np.array([[0, 2.0]])})
    pd.testing.assert_frame_equal(served, given)

import re
import subprocess
import sys

import pytest

from swag_dist import SwagError
from swag_dist.training.config import yaml_text
from swag_dist.training.config.load import (
    config_text,
    examples,
    known_keys,
    load_config,
    read_tree,
    validate,
)
from swag_dist.training.config.schedule import Schedule
from tests.support.runs import ROOT


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "train.epoch is not a setting. Did you mean 'train.epochs'"),
        ("trian.epochs=3", "Did you mean 'train.epochs'"),
        ("train.max_rank=3", "Did you mean 'swag.max_rank'"),
        ("workers=3", "Did you mean 'scaling.workers'"),
        ("train.epochs=many", "train.epochs can't be 'many'"),
        ("train.epochs=true", "train.epochs can't be True"),
        ("train.lr=-1", "train.lr can't be -1"),
        ("train.lr=.nan", "train.lr can't be"),
        ("train.schedule=cosin", "Did you mean 'cosine'"),
        ("train=3", "a section"),
        ("train.lr.x=3", "lr has no keys"),
        ("swag.max_rank=1", "at least 2"),
        ("swag.start_epoch=29", "at least 2 collections"),
        ("run.name=../other", "names a folder"),
        ("train.epochs", "key=value"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(SwagError, match=message):
        load_config("digits", [override])


def test_values_are_read_as_people_mean_them_and_survive_storing():
    overrides = [
        "train.lr=1e-3",
        "train.epochs=030",
        "run.name=1e5",
        "model=cnn",
        "model.args.a=2026-01-01",
    ]
    config = load_config("configs/digits.yaml", overrides)
    assert (config.train.lr, config.train.epochs, config.run.name) == (0.001, 30, "1e5")
    assert (config.model.name, config.model.args["a"]) == ("cnn", "2026-01-01")
    assert validate(read_tree(config_text(config).encode(), "stored")) == config


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\na: 2", "line 2.*twice"),
        ("a: [", "isn't valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "isn't valid YAML"),
        ("a: " + "[" * 500 + "]" * 500, "nested more than 32"),
        ("a: &a [*a]", "nested more than 32"),
        (BOMB, "more than 20,000 values"),
        ("#" * (yaml_text.MAX_BYTES + 1), "larger than 1 MiB"),
        ("", "should hold sections"),
    ],
    ids=range(8),
)
def test_broken_or_oversized_yaml_is_refused(text, message):
    with pytest.raises(SwagError, match=message):
        read_tree(text.encode(), "file")


def test_no_secret_is_stored():
    secrets = [
        "run.storage=s3://key:hunter2@bucket/x?secret_key=hunter2&region=r",
        "tracking.uri=https://hunter2@host",
        "data.source=s3://me:p@hunter2@bucket/x",
        "model.args={hf_token: hunter2, pool_token: PAD}",
    ]
    text = config_text(load_config("digits", secrets))
    assert "hunter2" not in text and "PAD" in text and "region=r" in text


@pytest.mark.parametrize("name", examples())
def test_every_example_is_valid(name):
    assert load_config(name).run.name == name


def test_every_key_says_what_it_does_on_the_generated_page():
    keys, page = list(known_keys()), (ROOT / "docs/reference/configuration.md").read_text()
    described = re.findall(r"(?m)^- `([\w.]+)`.*: \S+( \S+){4,}$", page)
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert {key for key, _ in described} == leaves


@pytest.mark.parametrize(
    "arguments",
    [
        "--help",
        "train digits train.epoch=1",
        "train digits scaling.workers=999 train.batch_size=999",
        "train digits swag.chains=3",
    ],
)
def test_help_and_config_errors_import_nothing_slow(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "swag_dist", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "ray", "mlflow", "pandas"}
    assert done.returncode == (arguments != "--help") and "Traceback" not in done.stderr


def schedule(name, *more):
    settings = [
        "train.epochs=20",
        "swag.start_epoch=10",
        "train.lr=1",
        "swag.lr=0.2",
        "train.batch_size=1",
    ]
    return Schedule.of(load_config("digits", [*settings, f"train.schedule={name}", *more]), 10)


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("paper", {0: 1, 50: 1, 70: 0.6, 90: 0.2, 150: 0.2}),
        ("cosine", {0: 1, 50: 0.6, 100: 0.2, 199: 0.2}),
        ("constant", {99: 1, 100: 0.2}),
        ("cyclical", {70: 0.6, 100: 0.92, 109: 0.2, 110: 0.92}),
        ("annealed", {100: 1, 140: 0.505, 180: 0.01}),
    ],
)
def test_schedules_have_their_shapes(name, rates):
    assert {step: schedule(name).learning_rate(step) for step in rates} == pytest.approx(rates)


def test_collections_come_every_n_epochs_or_steps_and_at_the_low_end_of_a_cycle():
    by_epoch, by_step = (
        schedule("cyclical", "swag.every=4"),
        schedule("paper", "swag.every=30", "swag.unit=step"),
    )
    assert [done for done in range(201) if by_epoch.collects(done)] == [140, 180]
    assert by_epoch.learning_rate(139) == by_epoch.learning_rate(179) == 0.2
    assert [done for done in range(201) if by_step.collects(done)] == [130, 160, 190]
    with pytest.raises(SwagError, match="at least 2 collections"):
        schedule("paper", "swag.every=60", "swag.unit=step")

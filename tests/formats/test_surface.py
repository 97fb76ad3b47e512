"""Whatever the last release's docs showed to programs, recorded in surface.json, is still there."""

import json
import shutil
from pathlib import Path

import pytest

import swag_dist
from swag_dist import Predictor
from swag_dist.training.config.load import flatten
from tests.formats.surface import surface
from tests.support.runs import command, results_of

V1 = Path(__file__).parent / "v1"
RELEASED, NOW = json.loads((V1.parent / "surface.json").read_text()), surface()
STORED = json.loads((V1 / "outputs.json").read_text())
CHANGED = {"evaluate.shift": None, "evaluate.conformal": "auto"}  # as CHANGELOG.md says
RUNS = {"houses": ("table/houses", "table/houses-packed"), "run": ("run", "data")}


def test_the_exports_are_there():
    assert all(getattr(swag_dist, name) for name in RELEASED["exports"])


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_released_call_still_binds(name):
    released, now = RELEASED["python"][name], NOW["python"][name]
    positional = released[: released.index("*")] if "*" in released else released
    assert now[: len(positional)] == positional and set(released) <= set(now)
    assert all(
        "=" in parameter or "*" in parameter for parameter in now if parameter not in released
    )


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_released_command_line_still_parses(name):
    released, now = RELEASED["commands"][name], NOW["commands"][name]
    assert now["arguments"] == released["arguments"]
    assert released["flags"].keys() <= now["flags"].keys()
    assert {flag for flag in released["flags"].items() if flag[1] != "required"} <= now[
        "flags"
    ].items()
    assert {flag for flag in now["flags"].items() if flag[1] == "required"} <= released[
        "flags"
    ].items()


def test_config_keys_keep_their_defaults():
    now = NOW["config"] | {"task": NOW["config"]["task.name"]}  # for which it is short
    assert {key: now[key] for key in RELEASED["config"]} == RELEASED["config"] | CHANGED


@pytest.mark.parametrize("name", RUNS)
def test_a_new_evaluation_has_the_released_result_keys_and_predict_columns(name, tmp_path):
    run, data = shutil.copytree(V1 / RUNS[name][0], tmp_path / "run"), V1 / RUNS[name][1]
    command(
        "evaluate", run, f"data.source={data}", "tracking.enabled=false", "--replace", "--no-ray"
    )
    keys = flatten(results_of(run))
    missing = [k for k in STORED["results"][name] if k not in keys]
    assert not missing
    columns = list(Predictor(run).predict(data).drop(columns="target"))
    released = [column for column in STORED["predict_columns"][name] if column != "target"]
    assert set(released) <= set(columns)

"""Whatever release d832c44 offered to programs, recorded in v1/surface.json, is still there."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest

import swag_dist
from swag_dist import Predictor
from swag_dist.config.load import flatten
from tests.formats.surface import surface
from tests.support.runs import command, results_of

V1 = Path(__file__).parent / "v1"
RELEASED, NOW = json.loads((V1 / "surface.json").read_text()), surface()
RUNS = {"houses": ("table/houses", "table/houses-packed"), "run": ("run", "data")}


def test_the_exports_and_the_spec_s_fields_are_there():
    assert all(getattr(swag_dist, name) for name in RELEASED["exports"])
    assert set(RELEASED["spec_fields"]) <= set(NOW["spec_fields"])


@pytest.mark.parametrize("path", RELEASED["python"])
def test_a_released_call_still_binds(path):
    module, _, name = path.rpartition(".")
    home = getattr(
        import_module(module), name
    ).__module__  # it may have moved, and be imported here
    for member, parameters in RELEASED["python"][path].items():
        now = NOW["python"][f"{home}.{name}"][member]
        positional = [p for p in parameters if p["kind"] != "KEYWORD_ONLY"]
        assert now[: len(positional)] == positional, member
        assert all(p in now for p in parameters), member
        assert all(p["default"] is not None for p in now if p not in parameters), member


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_released_command_line_still_parses(name):
    released, now = RELEASED["commands"][name], NOW["commands"][name]
    assert now["arguments"] == released["arguments"]
    assert released["flags"].items() <= now["flags"].items()
    assert all(flag in released["flags"] for flag, v in now["flags"].items() if v == "required")


def test_config_keys_keep_their_defaults():
    assert {key: NOW["config"][key] for key in RELEASED["config"]} == RELEASED["config"]


@pytest.mark.parametrize("name", RUNS)
def test_a_new_evaluation_has_the_released_result_keys_and_predict_columns(name, tmp_path):
    run, data = shutil.copytree(V1 / RUNS[name][0], tmp_path / "run"), V1 / RUNS[name][1]
    command(
        "evaluate", run, f"data.source={data}", "tracking.enabled=false", "--replace", "--no-ray"
    )
    keys = flatten(results_of(run))
    missing = [k for k in RELEASED["results"][name] if k not in keys]
    assert not missing
    columns = list(Predictor(run).predict(data).drop(columns="target"))
    released = [column for column in RELEASED["predict_columns"][name] if column != "target"]
    assert columns[: len(released)] == released

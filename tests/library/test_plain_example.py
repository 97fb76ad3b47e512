import subprocess
import sys

import pytest

from tests.support.runs import ROOT

RUN_AND_INTERRUPT = """
import os, runpy, sys, torch
script, save = sys.argv[1], torch.save

def run(folder, stop=None):
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    torch.save = lambda state, file: sys.exit() if state["epochs"] == stop else save(state, file)
    try:
        return runpy.run_path(script)
    except SystemExit:
        pass
    finally:
        os.chdir("..")

unbroken = run("unbroken")
run("broken", 29)
resumed = run("broken")
assert resumed["saved"]["epochs"] == 28
assert torch.equal(*(own["swag"].posterior().sample(0) for own in (unbroken, resumed)))
x, y = resumed["splits"][2][:]
right = resumed["predictor"].predict(x)["label"].astype(int) == y.numpy()
assert right.mean() == resumed["results"]["test"]["swag_calibrated"]["accuracy"] > 0.95
assert not {"ray", "mlflow"} & sys.modules.keys()
"""


@pytest.mark.long
def test_the_plain_example_resumes_exactly_and_needs_six_lines_and_neither_ray_nor_mlflow(tmp_path):
    script = ROOT / "examples/plain_loop.py"
    subprocess.run([sys.executable, "-c", RUN_AND_INTERRUPT, script], cwd=tmp_path, check=True)
    assert "<img" in (tmp_path / "broken/plain/report.html").read_text()
    lines = script.read_text().splitlines()[6:]
    assert sum(line.endswith("# +") for line in lines) == 6
    assert not any("swag" in line.lower() for line in lines if not line.endswith("# +"))

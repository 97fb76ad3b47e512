import subprocess
import sys

import pytest

from swag_dist.service.ray.cluster import loopback, private_home
from tests.support.runs import ROOT, results_of


@pytest.mark.cluster
def test_a_user_s_own_train_function_calibrates_and_counts_each_example_once(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")  # or it joins the machine's last `ray start`
    with loopback(), private_home(str(tmp_path)):
        subprocess.run(
            [sys.executable, ROOT / "examples/with_ray_train.py"], cwd=tmp_path, check=True
        )
    results = results_of(tmp_path / "ray-swag")
    assert results["data"]["examples"] == {"validation": 449, "test": 449}
    assert results["test"]["swag_calibrated"]["accuracy"] > 0.95

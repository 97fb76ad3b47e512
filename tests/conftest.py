import os
import signal
import sys

import pytest
import torch
from hypothesis import settings

from swag_dist.mlflow_settings import apply_defaults

apply_defaults()
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):  # tests never touch a user's own services
    os.environ.pop(name, None)
torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Packed 6 × 6 images of three classes, sorted by class, in several shards."""
    from tests.support.runs import pack_images

    return pack_images(tmp_path_factory.mktemp("data") / "images")


@pytest.fixture(scope="session", autouse=True)
def drawing():
    """Reports get no figures, which take longer than a small training. `with_figures` brings them back."""
    from swag_dist.service.report import figures

    draw, figures.run_figures = figures.run_figures, lambda *_: ()
    return draw


@pytest.fixture(autouse=True)
def user_modules_of():
    """Opening a run imports its copy of the user's code, which here may be the tests themselves."""
    path, modules = (
        sys.path[:],
        {n: module for n, module in sys.modules.items() if n.startswith("tests")},
    )
    yield
    sys.path[:] = path
    sys.modules.update(modules)


@pytest.fixture
def with_figures(drawing, monkeypatch):
    monkeypatch.setattr("swag_dist.service.report.figures.run_figures", drawing)

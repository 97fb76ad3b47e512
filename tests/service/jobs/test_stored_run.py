import itertools
import json
import shutil

import pytest

from swag_dist import Predictor, SwagError
from swag_dist.core.store import location
from swag_dist.service.report import figures
from swag_dist.training.config.load import config_text
from swag_dist.training.config.stored import open_run
from tests.support.ranks import on_ranks
from tests.support.runs import CNN, command, complete, results_of, small


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def one_quick_figure(monkeypatch):
    monkeypatch.setattr(figures, "run_figures", lambda *_: [("a", "A figure.", b"png")])


@pytest.fixture(scope="module")
def finished(images, tmp_path_factory):
    storage = tmp_path_factory.mktemp("finished")
    (storage / "c.yaml").write_text(
        config_text(small(images, storage, CNN | {"evaluate.num_samples": 2}))
    )
    command("train", storage / "c.yaml", "--no-ray")
    return storage


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy") / "run"


def train(run, *settings):
    command("train", run.parent / "c.yaml", f"run.storage={run.parent}", *settings, "--no-ray")


def draws_in_files(run):
    """The number of draws by each file that is there."""
    found = {
        json.loads((run / "predictor/predictor.json").read_text())["methods"]["swag"]["ensemble"][
            "recipe"
        ]["draws"]
    }
    if (run / "results.json").exists():
        found.add(results_of(run)["settings"]["num_samples"])
    if (run / "report.html").exists():
        found.add(int((run / "report.html").read_text().partition("num_samples: ")[2][0]))
    return found


@pytest.mark.long
def test_a_kill_at_any_write_of_a_replacement_leaves_all_old_or_all_new(
    finished, tmp_path, monkeypatch
):
    seen, real = [], location.write_atomically
    for victim in itertools.count(0, 2):
        run, writes = shutil.copytree(finished, tmp_path / str(victim)) / "run", itertools.count()

        def write(path, *rest, writes=writes, victim=victim):
            if (
                "/run/" in path
                and "/logs/" not in path  # these three are written from threads, at any time
                and not path.endswith(("lease.json", "progress.json"))
                and next(writes) >= victim
            ):
                raise Killed
            return real(path, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(location, "write_atomically", write)
            try:
                command("evaluate", run, "evaluate.num_samples=3", "--replace", "--no-ray")
                break
            except Killed:
                pass
        in_files = draws_in_files(run)
        assert len(in_files) == 1, victim
        command("inspect", run)
        expected = Predictor(run, method="swag").forward_passes
        train(run)
        assert draws_in_files(run) == {expected} and (run / "report.html").exists()
        assert (
            open_run(str(run))[1].evaluate.num_samples == results_of(run)["settings"]["num_samples"]
        )
        seen.append(expected)
    assert seen == sorted(seen) and set(seen) == {2, 3}


def test_after_a_replacement_the_first_command_still_finds_the_run_and_changes_nothing(run, capsys):
    command("evaluate", run, "evaluate.num_samples=3", "--replace", "--no-ray")
    train(run)
    assert "already finished" in capsys.readouterr().out and draws_in_files(run) == {3}
    (run / "predictor/predictor.json").unlink()
    train(run)
    assert draws_in_files(run) == {3}
    with pytest.raises(SwagError, match="other settings"):
        train(run, "evaluate.num_samples=4")


@pytest.mark.parametrize("pattern", ["predictor/*.json", "predictor/*.arrow", "results.json"])
@pytest.mark.parametrize("delete", [False, True])
def test_inspect_finds_damage_and_train_mends_it(run, images, pattern, delete):
    before, file = Predictor(run).predict(images), min(run.glob(pattern))
    file.unlink() if delete else file.write_bytes(file.read_bytes()[:-9])
    if not (delete and pattern == "results.json"):  # without which it is an unfinished run
        with pytest.raises(SwagError, match=f"{file.name}.*`train` command makes it again"):
            command("inspect", run)
    train(run)
    command("inspect", run)
    assert Predictor(run).predict(images).equals(before)


@pytest.mark.long
def test_a_baseline_that_diverges_costs_its_row_and_can_be_given_another_setting(run):
    shutil.rmtree(run)
    train(run, "baselines.methods=[sgd, sgld]", "baselines.sgld_lr=1e30")
    results = results_of(run)
    assert {"swag_calibrated", "sgd"} <= results["test"].keys() and "sgld" not in results["test"]
    assert any("sgld is missing" in text and "diverged" in text for text in results["warnings"])
    rows = []
    for rate in (0.01, 0.02):
        command("evaluate", run, f"baselines.sgld_lr={rate}", "--replace", "--no-ray")
        rows.append(results_of(run)["test"]["sgld"]["nll"])
    assert rows[0] != rows[1] and not results_of(run)["failures"]


def test_a_baseline_that_diverges_on_several_ranks_leaves_none_waiting(images, tmp_path):
    changes = {"baselines.methods": ["sgld"], "baselines.sgld_lr": 1e30}
    assert list(on_ranks(2, complete, small(images, tmp_path, changes))[1]["failures"]) == ["sgld"]

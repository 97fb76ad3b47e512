import pytest

from swag_dist import SwagError
from swag_dist.service.sweeps.objective import Objective
from swag_dist.service.sweeps.space import Space
from swag_dist.service.sweeps.trials import burn_in_key
from swag_dist.service.sweeps.winner import choose, edge_advice
from swag_dist.training.config.load import change, load_config
from swag_dist.training.config.schedule import Schedule
from tests.support.runs import command


def space(text, *more):
    return Space(load_config("sweep-digits", [f"sweep.space={text}", *more]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{train.lrr: [1]}"], "Did you mean 'train.lr'"),
        (["{swag.max_rank: [1, 5]}"], "swag.max_rank=1.*at least 2"),
        (["{train.lr: []}"], "should be a list"),
        (["{}", "sweep.recipes=[{swag.lrr: 1}]"], "In sweep.recipes.*Did you mean 'swag.lr'"),
        (["{swag.lr: [1]}", "sweep.recipes=[{swag.lr: 1}]"], "in both"),
        (["{}", "sweep.recipes=[{model.args.x: 1}, {}]"], "all of sweep.recipes need it"),
        (["{}", "sweep.search=random", "sweep.trials=2"], "needs a sweep.space"),
        (["{train.lr: {logunifrom: [1, 2]}}"], "Did you mean 'loguniform'"),
        (["{train.lr: {uniform: [1, 2]}}"], "need sweep.search"),
        (["{train.lr: {loguniform: [0, 2]}}"], "above 0"),
        (["{train.lr: [1]}", "sweep.search=random"], "needs sweep.trials"),
        (["{run.name: [a]}"], "can't be swept"),
        (["{train.epochs: [30, 12], swag.start_epoch: [5, 20]}"], "at least 2 collections"),
        (
            [f"{{run.seed: {list(range(200))}, evaluate.seed: {list(range(200))}}}"],
            "limit is 20,000",
        ),
    ],
    ids=range(14),
)
def test_a_bad_space_is_refused(arguments, message):
    with pytest.raises(SwagError, match=message):
        space(*arguments)


def test_random_search_is_seeded_within_its_ranges_and_keeps_grids_whole():
    text = "{train: {lr: {loguniform: [1e-4, 1]}, batch_size: {uniform: [8, 9]}}, swag.max_rank: [2, 5]}"
    a, b = (space(text, "sweep.search=random", "sweep.trials=60") for _ in range(2))
    assert a.combinations == b.combinations and (len(a.trainings()), len(a.combinations)) == (
        60,
        120,
    )
    assert 20 < sum(1e-4 <= training["train.lr"] < 1e-2 for training in a.trainings()) < 40
    assert {training["train.batch_size"] for training in a.trainings()} == {8, 9}


@pytest.mark.parametrize(
    ("changes", "shared"),
    [
        ({"train.schedule": "cyclical", "swag.every": 2, "train.epochs": 50}, True),
        ({"train.schedule": "cosine"}, False),
        ({"swag.lr": 0.01}, False),  # the paper's schedule reaches it within the burn-in
        ({"train.momentum": 0.5}, False),
        ({"run.seed": 1}, False),
    ],
)
def test_a_burn_in_is_shared_exactly_when_it_is_the_same(changes, shared):
    base = change(load_config("sweep-digits"), {"sweep": None})
    assert (
        burn_in_key(Schedule.of(base, 999)) == burn_in_key(Schedule.of(change(base, changes), 999))
    ) == shared


def test_the_cheapest_setting_within_the_tolerance_is_recommended():
    table = [(30, 20, 0.300), (10, 20, 0.303), (10, 5, 0.304), (5, 20, 0.31), (5, 2, None)]
    rows = [
        {"forward_passes": s, "swag.max_rank": k, "nll": nll, "calibrated_nll": nll}
        for s, k, nll in table
    ]
    chosen = choose(rows, 0.005, Objective())
    assert (chosen["best"], chosen["recommended"]) == (rows[0], rows[2])
    assert chosen["cost_curve"] == [rows[3], rows[1], rows[0]]


def test_a_dry_run_prints_the_plan_and_starts_nothing(tmp_path, capsys):
    command("sweep", "sweep-digits", f"run.storage={tmp_path}", "--dry-run")
    output = capsys.readouterr().out
    assert all(
        text in output
        for text in ("36 combinations", "2 at K = 20, from 1 burn-in", "evaluations  6", "MB")
    )
    assert not (tmp_path / "sweep-digits").exists()


def test_rows_are_ranked_by_what_predict_would_use():
    rows = [
        {"nll": plain, "calibrated_nll": calibrated, "forward_passes": 30, "swag.max_rank": 2}
        for plain, calibrated in ((0.30, 0.29), (0.35, 0.27), (None, None))
    ]
    assert (
        choose(rows, 0.005, Objective())["best"]
        == choose(rows, 0.005, Objective())["recommended"]
        == rows[1]
    )


@pytest.mark.parametrize(
    ("overrides", "chains"),
    [
        ([], {1, 2}),
        (["scaling.workers=1"], {1, 2, 4}),
        (["scaling.workers=3", "train.epochs=42"], {1, 3}),
        (["scaling.sharding=fsdp"], {1}),
        (["train.epochs=3", "swag.start_epoch=1"], {1}),
        (["swag.chains=2"], {1, 2}),
    ],
)
def test_the_default_recipes_cost_what_the_config_does_and_include_it(overrides, chains):
    config = load_config("fashion-mlp", overrides)
    default = Space(config)
    configs = [default.config_of(combination) for combination in default.combinations]
    assert {variant.epochs_in_all for variant in configs} == {config.epochs_in_all}
    assert {variant.swag.chains for variant in configs} == chains
    assert {variant.swag_lr for variant in configs} == {0.025, 0.05, 0.1}
    assert Schedule.of(configs[0], 55_000).collections == Schedule.of(config, 55_000).collections
    assert all(Schedule.of(variant, 55_000).collections >= 20 for variant in configs[1:])
    burn_ins = {burn_in_key(Schedule.of(variant, 55_000)) for variant in configs[1:]}
    assert len(burn_ins) == 2 * len(chains)


def test_a_winner_at_the_edge_of_what_was_tried_is_pointed_out():
    grid = space("{swag.lr: [0.01, 0.02, 0.04], train.momentum: [0, 0.5, 0.9], train.lr: [1, 2]}")
    best = {"swag.lr": 0.04, "train.momentum": 0, "train.lr": 2}
    assert edge_advice(grid, best) == [
        "The best swag.lr, 0.04, is at the upper edge of those tried (0.01 to 0.04). Try higher values."
    ]
    assert not edge_advice(grid, best | {"swag.lr": 0.02})
    drawn = space("{swag.lr: {loguniform: [1e-4, 1]}}", "sweep.search=random", "sweep.trials=3")
    assert "lower edge" in edge_advice(drawn, {"swag.lr": 2e-4})[0]
    assert not edge_advice(drawn, {"swag.lr": 1e-3})
    default = Space(load_config("fashion-mlp"))
    found = edge_advice(default, default.combinations[-1])
    assert [text.split()[2] for text in found] == ["swag.chains,", "swag.lr,"]

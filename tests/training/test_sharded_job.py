"""Jobs with `scaling.sharding: fsdp`, against the same job without."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from swag_dist import Posterior, Predictor, SwagError
from swag_dist.core.distributed.mesh import Mesh
from swag_dist.core.posterior.shards import joined
from swag_dist.core.store.checkpoint import read_last
from swag_dist.inference.prediction.predictor import ShardedPredictor
from swag_dist.service.jobs.plan import make_plan
from swag_dist.training.config.load import change
from swag_dist.training.config.stored import folder_of
from swag_dist.training.models import build as building
from swag_dist.training.models import in_parts
from swag_dist.training.models.build import place_model
from swag_dist.training.models.sharding import Sharding, find_blocks
from swag_dist.training.reporter import Reporter
from swag_dist.training.sources import open_data
from tests.support.dense import close
from tests.support.networks import Blocks
from tests.support.ranks import on_ranks
from tests.support.runs import complete, image_arrays, small, task_of, trainer

pytestmark = pytest.mark.long

BLOCKS = {"model.name": "tests.support.networks:Blocks", "model.args": {}, "train.lr": 0.02}
FSDP = {"scaling.sharding": "fsdp", "run.name": "sharded"}


def posterior_of(config):
    return Posterior.load(folder_of(config).posterior.uri)


def build(config):
    """Also the bytes of matrices that were whole when the factory ended."""
    in_parts.LEAST_BYTES, whole = 100, []
    build_model = building.build_model

    def watched(*arguments):
        model = build_model(*arguments)
        whole.append(sum(p.untyped_storage().nbytes() for p in model.parameters() if p.ndim == 2))
        return model

    building.build_model = watched
    sharding = Sharding.of(config, Mesh.create(), trains=True)
    try:
        model = place_model(
            config.model, task_of(config), 3, torch.device("cpu"), sharding, pretrained=True
        )
    finally:
        building.build_model = build_model
    return {name: joined(p) for name, p in model.named_parameters()} | {
        "start": model.start
    }, whole[0]


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_model_built_in_parts_has_the_weights_of_one_built_whole(images, tmp_path, pretrained):
    changes = BLOCKS | FSDP
    if pretrained:
        state = {name: p.detach() + 1 for name, p in Blocks().named_parameters()}
        for index, names in enumerate((list(state)[:5], list(state)[5:])):
            safetensors.torch.save_file(
                {n: state[n] for n in names}, tmp_path / f"{index}.safetensors"
            )
        changes |= {"model.weights": str(tmp_path), "model.reinitialize": ["head"]}
    config = small(images, tmp_path, changes)
    model = place_model(config.model, task_of(config), 3, torch.device("cpu"), pretrained=True)
    expected = dict(model.named_parameters()) | {"start": model.start}
    for weights, whole in on_ranks(3, build, config):
        assert all(torch.equal(weights[name], tensor) for name, tensor in expected.items())
        assert whole <= model.entry.weight.nbytes + model.gate.weight.nbytes
    if pretrained:
        assert torch.equal(model.gate.weight, state["gate.weight"])


EVERYTHING = BLOCKS | {
    "train.accumulate": 2,
    "train.clip_norm": 0.5,
    "train.activation_checkpointing": True,
    "swag.validate_mean": True,
    "swag.parameters": ["blocks", "gate", "head"],
    "evaluate.max_passes": 3,
    "evaluate.geometry": 1,
    "evaluate.num_samples": 4,
    "baselines.methods": ["sgd", "sgd_iterates"],
}


def predict_together(uri, x, method):
    return ShardedPredictor(uri, method=method, trust_code=True).predict(x)


def test_a_sharded_job_gives_the_results_and_predictions_of_one_process(images, tmp_path):
    alone = small(images, tmp_path, EVERYTHING | {"train.activation_checkpointing": False})
    config = small(images, tmp_path, EVERYTHING | FSDP)
    expected, results = complete(alone), on_ranks(3, complete, config)[0]
    close(posterior_of(config).mean, posterior_of(alone).mean, 1e-4)
    close(posterior_of(config).sample(2), posterior_of(alone).sample(2), 1e-4)
    assert results["test"].keys() == expected["test"].keys()
    for method, metrics in expected["test"].items():
        assert results["test"][method]["nll"] == pytest.approx(metrics["nll"], abs=1e-3), method
    assert np.allclose(
        *(outcome["geometry"][0]["loss"][12] for outcome in (results, expected)), atol=1e-4
    )
    rows = [read_last(folder_of(variant).checkpoints)["history"][-1] for variant in (config, alone)]
    assert rows[0] == pytest.approx(rows[1], abs=5e-3)

    x, uri = image_arrays(7, 2)[0], folder_of(config).root.uri
    for method in ("swag", "sgd"):
        frames = [
            Predictor(run, method=method, trust_code=True).predict(x)
            for run in (uri, folder_of(alone).root.uri)
        ]
        frames.append(on_ranks(2, predict_together, uri, x, method)[1])
        for frame in frames[1:]:
            assert np.allclose(frame["confidence"], frames[0]["confidence"], atol=1e-4)
    under_ddp = on_ranks(2, complete, change(config, {"scaling.sharding": "none"}), False)[0]
    assert under_ddp["test"]["swag"]["nll"] == pytest.approx(
        results["test"]["swag"]["nll"], abs=1e-5
    )


class Killed(Exception):
    pass


class DiesAt(Reporter):
    def __init__(self, step):
        self.step = step

    def progress(self, stage, done, total):
        if done == self.step:
            raise Killed


def train(config, *deaths):
    for step in deaths:
        with pytest.raises(Killed):
            trainer(config, DiesAt(step)).run()
    trainer(config).run()


def die(config, step):
    with pytest.raises(Killed):
        trainer(config, DiesAt(step)).run()


@pytest.mark.parametrize(
    "changes",
    [
        {"train.optimizer": "adamw", "train.lr": 1e-3, "train.clip_norm": 1},
        {"train.optimizer": "muon", "train.lr": 1e-3},
        {"train.precision": "bf16", "model.args": {"norm": True}, "checkpoint.background": True},
    ],
)
def test_killed_and_resumed_on_the_same_ranks_it_ends_bit_for_bit_the_same(
    images, tmp_path, changes
):
    config = small(images, tmp_path, BLOCKS | FSDP | {"checkpoint.every_steps": 5} | changes)
    broken = change(config, {"run.name": "broken"})
    on_ranks(2, train, config)
    on_ranks(2, train, broken, 17, 38)
    assert torch.equal(posterior_of(config).sample(0), posterior_of(broken).sample(0))
    history = [read_last(folder_of(variant).checkpoints)["history"] for variant in (config, broken)]
    assert history[0] == history[1]


def test_a_run_of_three_shards_goes_on_with_two_and_under_ddp_and_keeps_its_base_once(
    images, tmp_path
):
    alone, config = small(images, tmp_path, BLOCKS), small(images, tmp_path, BLOCKS | FSDP)
    train(alone)
    on_ranks(3, die, config, 26)
    assert len(list(tmp_path.glob("sharded/**/*frozen-*"))) == 3  # for both kept checkpoints
    on_ranks(2, die, config, 38)
    on_ranks(2, train, change(config, {"scaling.sharding": "none"}))
    close(posterior_of(config).deviations, posterior_of(alone).deviations, 1e-4)
    assert len(list(tmp_path.glob("run/**/*frozen-*"))) == 1
    # One file is the last checkpoint's, and two are of the one before, which had two shards.
    assert len(list(tmp_path.glob("sharded/**/*frozen-*"))) == 3


def test_a_damaged_shard_of_the_newest_checkpoint_falls_back_to_the_one_before(images, tmp_path):
    config = small(images, tmp_path, BLOCKS | FSDP)
    on_ranks(2, train, config)
    expected, folder = posterior_of(config).sample(0), folder_of(config).checkpoints
    (folder / read_last(folder)["states"][0]["more"][0]["path"]).write_bytes(b"cut")
    on_ranks(2, train, config)
    assert torch.equal(posterior_of(config).sample(0), expected)


def test_sharded_chains_share_their_burn_in_as_under_ddp(images, tmp_path):
    changes = BLOCKS | {"swag.chains": 2, "distill.epochs": 1, "evaluate.num_samples": 2}
    configs = [small(images, tmp_path, changes | sharding) for sharding in ({}, FSDP)]
    ddp, sharded = (on_ranks(4, complete, config)[0]["test"] for config in configs)
    close(*(posterior_of(config).deviations for config in configs), 1e-4)
    for method in ("multiswag", "swag_distilled"):
        assert sharded[method]["nll"] == pytest.approx(ddp[method]["nll"], abs=1e-3)


def scalar():
    model = Blocks()
    model.scale = nn.Parameter(torch.tensor(1.0))
    return model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scaling.blocks": ["blokcs.*"]}, "default blocks are: blocks.0, blocks.1"),
        ({"scaling.blocks": ["blocks"]}, r"never called. Try blocks.\*"),
        ({"scaling.blocks": ["again"]}, "tied to one outside"),
        ({"model.name": f"{__name__}:scalar"}, "can't shard the scalar scale"),
        ({"model.name": "tests.support.networks:Unusual"}, "spectral norm"),
        ({"baselines.methods": ["laplace"]}, "can't be sharded"),
    ],
)
def test_what_can_t_be_sharded_is_refused_before_training(images, tmp_path, changes, message):
    config = small(images, tmp_path, BLOCKS | FSDP | changes)
    with pytest.raises(SwagError, match=message):
        make_plan(config, open_data(config))


def test_blocks_are_named_by_class_or_by_name():
    assert list(find_blocks(Blocks(), ["LayerNorm", "head"])) == [
        "head",
        "blocks.0.1",
        "blocks.1.1",
    ]
    assert list(find_blocks(Blocks(), ["blocks.*"])) == ["blocks.0", "blocks.1"]


def test_the_memory_check_counts_a_worker_s_shards_without_building_the_model(images, tmp_path):
    changes = {"model.args": {"hidden": [20_000] * 21}}  # 8 billion weights
    plans = [
        make_plan(c, open_data(c))
        for c in (small(images, tmp_path, changes | sharding) for sharding in ({}, FSDP))
    ]
    with pytest.raises(SwagError, match=r"98\.5 GB of memory.*scaling\.sharding=fsdp"):
        plans[0].check_memory(64, 80e9, "on its GPU", gpu=True)
    plans[1].check_memory(64, 7.3e9, "on its GPU", gpu=True)
    with pytest.raises(SwagError, match=r"7\.2 GB of memory"):
        plans[1].check_memory(64, 7e9, "on its GPU", gpu=True)

"""Language models from raw text to predictions, with a small Llama and GPT-2 in folders."""

import itertools
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from swag_dist import Posterior, Predictor, SwagError
from swag_dist.automl.language.kind import Language
from swag_dist.automl.text.tokens import TextInput
from swag_dist.core.store.location import Location
from swag_dist.service.jobs.plan import make_plan
from swag_dist.training.config.load import load_config
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.data.shard_module import ShardDataModule
from swag_dist.training.data.shards import Shards, read_shard
from tests.support.dense import close
from tests.support.ranks import on_ranks
from tests.support.runs import ROOT, command, complete, results_of

pytestmark = pytest.mark.extras

FACTS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black"}
LINES = [f"the {thing} is {colour} ." for thing, colour in FACTS.items()]
TEXT = "\n".join(np.random.default_rng(0).choice(LINES, 400)) + "\n"
SETTINGS = ["train.epochs=3", "train.lr=1e-2", "swag.every=0.5", "evaluate.num_samples=3"]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("hub")
    words = ["<s>", "?", "the", "is", ".", *itertools.chain(*FACTS.items())]
    made = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "?")
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {
        "vocab_size": len(words),
        "bos_token_id": 0,
        "eos_token_id": 0,
        "initializer_range": 0.2,
    }
    sizes |= {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 32,
    }
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    configs = {
        "llama": transformers.LlamaConfig(intermediate_size=32, **sizes),
        "gpt2": transformers.GPT2Config(**sizes, **no_dropout),
    }
    torch.manual_seed(0)
    for name, config in configs.items():
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.to(torch.bfloat16).save_pretrained(folder / name, max_shard_size="10KB")
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=made, bos_token="<s>"
        ).save_pretrained(folder / name)
    return folder


def pack(source, model, out, *more):
    command(
        "pack",
        source,
        "--task",
        "language_model",
        "--tokenizer",
        model,
        "--block-size",
        16,
        "--out",
        out,
        *more,
    )
    dataset = Dataset.open(Location.of(out))
    return [
        read_shard(shards, shards.records[0], dataset.spec) for shards in dataset.splits.values()
    ]


def test_text_is_packed_in_order_however_it_was_saved(hub, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    (tmp_path / "b.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "c.jsonl").write_text(json.dumps({"text": TEXT}) + '\n{"text": null}\n')
    packed = [
        pack(file, hub / "gpt2", tmp_path / file.stem, "--random-split")
        for file in sorted(tmp_path.iterdir())
    ]
    x, y = (
        np.concatenate([split[name] for split in packed[0]]).ravel() for name in ("input_ids", "y")
    )
    assert len(x) == 2000 and x[0] == 0 and (x[1:] == y[:-1]).all() and (y[::5] == 2).all()
    for other in packed[1:]:
        assert all(np.array_equal(a["y"], b["y"]) for a, b in zip(packed[0], other, strict=True))
    (tmp_path / "short.txt").write_text(LINES[0])
    with pytest.raises(SwagError, match="has 5 tokens, and a block needs 16"):
        pack(tmp_path / "short.txt", hub / "gpt2", tmp_path / "short")
    with pytest.raises(SwagError, match="takes 32 tokens"):
        pack(tmp_path / "a.txt", hub / "gpt2", tmp_path / "long", "--block-size", 64)


def test_it_learns_and_scores_texts_and_choices_as_transformers_does(hub, tmp_path, monkeypatch):
    import mlflow
    import transformers

    monkeypatch.chdir(tmp_path)
    shutil.copytree(hub / "gpt2", "model")
    (tmp_path / "facts.txt").write_text(TEXT)
    pack(
        "facts.txt", "model", "packed", "--random-split"
    )  # or its four lines would count as copies
    command(
        "train",
        "language-model",
        *SETTINGS,
        "model.args.lora_rank=0",
        "tracking.log_model=true",
        "--no-ray",
    )
    run = "runs/language-model"
    results = results_of(run)["test"]["swag_calibrated"]
    assert results["perplexity"] < 1.5 and results["ece"] < 0.1  # the best is 4 ** (1 / 5)

    reference = transformers.AutoModelForCausalLM.from_pretrained(
        "model", dtype=torch.float32
    ).eval()
    tokenizer, mean = (
        transformers.AutoTokenizer.from_pretrained("model"),
        Posterior.load(f"{run}/posterior").mean,
    )
    torch.nn.utils.vector_to_parameters(mean, reference.parameters())
    texts = [LINES[0], "the sky is green . blue blue", " ".join(LINES * 3)]
    ids = torch.tensor([[0, *tokenizer(texts[1]).input_ids]])
    expected = -7 * reference(ids, labels=ids).loss.item()
    shutil.rmtree("model")  # predicting doesn't need it
    assert Predictor(run, method="swa").predict(texts)["log_likelihood"][1] == pytest.approx(
        expected, rel=1e-4
    )
    frame = Predictor(run).predict(texts)
    assert list(frame["tokens"]) == [5, 7, 60] and frame["perplexity"].idxmax() == 1
    assert np.allclose(
        frame["total_uncertainty"], frame["data_uncertainty"] + frame["model_uncertainty"]
    )

    rows = [{"text": f"the {thing} is", "choices": list(FACTS.values())} for thing in FACTS]
    pd.DataFrame(rows).to_json("rows.jsonl", orient="records", lines=True)
    wide = (
        pd.DataFrame(rows)
        .drop(columns="choices")
        .assign(**{f"choice_{i}": c for i, c in enumerate(FACTS.values())})
    )
    wide.to_csv("rows.csv", index=False)
    served = mlflow.pyfunc.load_model(str(next(tmp_path.rglob("MLmodel")).parent))
    frames = [Predictor(run).predict(given) for given in (rows, "rows.jsonl", "rows.csv")]
    for frame in (*frames, served.predict(pd.DataFrame(rows))):
        assert list(frame["choice"]) == list(FACTS.values()) and list(frame["tokens"]) == [1] * 4
        assert sum(json.loads(frame["probabilities"][0])) == pytest.approx(1)
    assert list(Predictor(run).predict(["the sky \ud83d"])["tokens"]) == [3]
    with pytest.raises(SwagError, match="Row 2 of the input, counted from 1, has no text"):
        Predictor(run).predict(["the sky", ""])
    command("predict", run, "facts.txt", "--out", "lines.csv")
    assert len(pd.read_csv("lines.csv")) == 400
    command("evaluate", run, "--data", "facts.txt", "--recalibrate")
    assert results_of(f"{run}/evaluations/1")["test"]["swag"]["perplexity"] < 1.5


def train_each(configs):
    return [complete(config) for config in configs]


def test_sharded_with_or_without_adapters_it_equals_one_process(hub, tmp_path):
    (tmp_path / "facts.txt").write_text(TEXT)
    alone, sharded = [], []
    for name, rank in (("llama", 4), ("gpt2", 0)):
        pack(tmp_path / "facts.txt", hub / name, tmp_path / f"packed-{name}")
        overrides = [*SETTINGS, f"data.source={tmp_path}/packed-{name}", f"run.storage={tmp_path}"]
        overrides += [f"model.args.lora_rank={rank}", "train.optimizer=sgd", "train.lr=0.05"]
        alone.append(load_config("language-model", [*overrides, f"run.name={name}"]))
        more = [
            "scaling.sharding=fsdp",
            "train.activation_checkpointing=true",
            "evaluate.memory_mb=0.01",
        ]
        sharded.append(load_config("language-model", [*overrides, f"run.name={name}-fsdp", *more]))
    for config, expected, results in zip(
        alone, train_each(alone), on_ranks(2, train_each, sharded)[0], strict=True
    ):
        name = config.run.name
        close(
            *(
                Posterior.load(tmp_path / run / "posterior").sample(1)
                for run in (name, f"{name}-fsdp")
            ),
            1e-3,
        )
        for method, metrics in expected["test"].items():
            assert results["test"][method]["nll"] == pytest.approx(metrics["nll"], abs=1e-3)
    assert len(list(tmp_path.glob("llama-fsdp/**/*frozen*"))) == 2  # once, in two shards


SHAPES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}


def plan_of(size, overrides):
    import transformers

    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    llama = transformers.LlamaConfig(
        vocab_size=128256, num_key_value_heads=8, **dict(zip(names, SHAPES[size], strict=True))
    )
    text = TextInput(
        column="t",
        name="m",
        tokenizer="",
        config=llama.to_dict(),
        max_tokens=256,
    )
    spec = Language(
        vocabulary=128256,
        inputs={"input_ids": Field(dtype="int32", shape=[256])},
        target_shape=[256],
        text=text,
    )
    split = Shards(Location("."), [{"examples": 10_000}])
    config = load_config("language-model", overrides)
    return make_plan(
        config, ShardDataModule(config, Dataset(spec, {"train": split, "validation": split}))
    )


def test_the_sizing_guide_and_its_kuberay_example_agree_with_the_job_s_own_check():
    guide = (ROOT / "docs/guides/large-models.md").read_text()
    rows = re.findall(r"\| (\d+B) \| (\w+).*?\| (\d+) \| (\d+) GB \| ([\d,]+) GB", guide)
    assert len(rows) == 4
    for size, covered, workers, each, stored in rows:
        rank = 0 if covered == "all" else 8
        plan = plan_of(size, ["scaling.sharding=fsdp", f"model.args.lora_rank={rank}"])
        assert covered in ("all", f"{plan.weights / 1e6:.0f}M")
        assert round(
            (plan.state_bytes(int(workers)) + plan.model_bytes(int(workers))) / 1e9
        ) == int(each)
        assert (
            f"{(plan.state_bytes(1) + 4 * (plan.parameters - plan.weights)) / 1e9:,.0f}" == stored
        )

    job = yaml.safe_load((ROOT / "cluster/rayjob-8b.yaml").read_text())["spec"]
    plan, (group,) = (
        plan_of("8B", job["entrypoint"].split()[3:]),
        job["rayClusterSpec"]["workerGroupSpecs"],
    )
    gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert plan.config.scaling.workers == group["maxReplicas"] * gpus == int(rows[0][2])
    plan.check_memory(16, 80e9, "", gpu=True)
    plan.check_host_memory(16, 512 * 2**30 / gpus, "")


def test_a_mixture_of_experts_is_loaded_through_files_and_predicts_as_the_original(tmp_path):
    import transformers

    from swag_dist.automl.text.hub_models import CausalModel

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 11}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_local_experts=3, **sizes, **heads)
    original = transformers.AutoModelForCausalLM.from_config(config).eval()
    original.save_pretrained(tmp_path)
    text = TextInput.model_construct(name=str(tmp_path), config=config.to_dict())
    model = CausalModel(Language.model_construct(text=text, vocabulary=11)).to_empty(device="cpu")
    for loaded, buffer in zip(model.buffers(), original.buffers(), strict=True):
        loaded.copy_(buffer)
    model.load_checkpoint()
    ids = torch.arange(8)[None]
    close(model.eval()(ids), original(ids).logits)

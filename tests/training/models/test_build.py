import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from swag_dist import SWAG, Classification, SwagError
from swag_dist.plugins import MODELS, load
from swag_dist.training.config.load import change, examples, load_config
from swag_dist.training.config.sections.model import ModelConfig
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.data.prepare import settings_for_data
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.models.build import build_model
from swag_dist.training.models.pretrained import load_pretrained
from tests.support.dense import flatten
from tests.support.runs import command, complete, pack_arrays, trainer


def task(classes):
    inputs = {"x": Field(dtype="float32", shape=[4])}
    return Classification(Arrays(inputs=inputs, classes=list(map(str, range(classes)))))


@pytest.mark.parametrize(
    ("name", "classes", "millions"),
    [
        ("vgg16", 10, 15.25),
        ("preresnet164", 10, 1.70),
        ("wideresnet28x10", 10, 36.48),
        ("resnet152", 1000, 60.19),
    ],
)
def test_the_paper_s_networks_have_their_published_sizes(name, classes, millions):
    with torch.device("meta"):
        model = load(MODELS[name].factory)((3, 32, 32), classes)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 2) == millions


def test_the_paper_s_wideresnet_has_biases_and_strides_late_and_the_default_is_unchanged():
    with torch.device("meta"):
        default, paper = (
            load(MODELS["wideresnet28x10"].factory)((3, 32, 32), 10, as_paper)
            for as_paper in (False, True)
        )
    for model, strides, biased in ((default, [2, 1, 2], False), (paper, [1, 2, 2], True)):
        convs = [
            module for module in model.body[5].modules() if isinstance(module, torch.nn.Conv2d)
        ]
        assert [(conv.stride[0], conv.bias is not None) for conv in convs] == [
            (s, biased) for s in strides
        ]
    assert sum(p.numel() for p in paper.parameters()) == 36_489_290


def test_the_small_cifar_recipe_trains_on_20_classes_of_a_packed_folder(tmp_path):
    x, y = (
        np.random.default_rng(0).integers(256, size=(88, 32, 32, 3), dtype=np.uint8),
        np.arange(88) % 22,
    )
    packed = pack_arrays(
        tmp_path / "packed", {"train": (x, y), "test": (x[:44], y[:44])}, validation=22
    )
    shorter = [
        "train.epochs=2",
        "swag.start_epoch=0",
        "train.batch_size=30",
        "evaluate.num_samples=2",
    ]
    where = [f"data.source={packed}", f"run.storage={tmp_path}", "evaluate.scales=[]"]
    results = complete(load_config("cifar100-small", [*shorter, *where]))
    assert len(results["data"]["classes"]) == 20 and results["data"]["examples"]["ood"] == 4
    assert (
        0 <= results["ood"]["swag"]["auroc_model"] <= 1
        and results["ood"]["swa"]["auroc_model"] is None
    )


def raw_files(name, folder):
    """Tiny files in the real formats. Returns the overrides that use them."""
    generator = np.random.default_rng(0)
    if name == "imagenet":
        for split in ("train", "val"):
            for synset in ("n01440764", "n01443537"):
                (images := folder / split / synset).mkdir(parents=True)
                for index in range(4):
                    pixels = generator.integers(256, size=(40 + index, 50, 3), dtype=np.uint8)
                    Image.fromarray(pixels).save(images / f"{synset}_{index}.JPEG")
        command("pack", folder / "train", "--test", folder / "val", "--out", folder / "packed")
        torch.save(load(MODELS["resnet152"].factory)((3, 64, 64), 2).state_dict(), folder / "w.pth")
        return {
            "data.source": f"{folder}/packed",
            "data.image_size": 64,
            "model.weights": f"{folder}/w.pth",
        }
    files, names = (
        [*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin"],
        "batches.meta.txt",
    )
    if name == "cifar100":
        files, names = ["train.bin", "test.bin"], "fine_label_names.txt"
    for file in files:
        rows = generator.integers(
            256, size=(4 if name == "cifar10" else 8, 3073 + (name == "cifar100")), dtype=np.uint8
        )
        rows[:, -3073] = np.arange(len(rows)) % 2
        rows.tofile(folder / file)
    (folder / names).write_text("\n".join(f"class{i}" for i in range(int(name[5:]))) + "\n\n")
    return {"data.folder": str(folder), "data.validation": 2}


@pytest.mark.parametrize(
    "recipe",
    [name for name in examples() if name.startswith(("cifar", "imagenet")) and "small" not in name],
)
@pytest.mark.long
def test_each_recipe_takes_steps_on_files_in_its_real_format(recipe, tmp_path):
    changes = raw_files(recipe.split("-")[0], tmp_path)
    changes |= {"run.storage": str(tmp_path / "runs"), "train.batch_size": 2, "swag.max_rank": 2}
    short = trainer(change(load_config(recipe), changes))
    before = flatten(short.model)
    swag = SWAG(short.model, 2)
    for _ in range(2):
        short.train_step(next(short.batches(0, 2, 0, 1, 0)))
        swag.collect()
    assert short.loss_sum.isfinite() and not torch.equal(before, flatten(short.model))
    assert swag.posterior().variance.sum() > 0


@pytest.mark.parametrize("file", ["w.safetensors", "w.pt"])
def test_pretrained_weights_load_and_a_new_head_must_be_named(tmp_path, file):
    source = build_model(ModelConfig(), task(5), 1)
    state = {f"module.{name}": tensor for name, tensor in source.state_dict().items()}
    (torch.save if file == "w.pt" else safetensors.torch.save_file)(state, tmp_path / file)
    model = build_model(ModelConfig(), task(3), 2)
    with pytest.raises(SwagError, match=r"head\.weight has shape.*model\.reinitialize"):
        load_pretrained(model, ModelConfig(weights=str(tmp_path / file)))
    load_pretrained(model, ModelConfig(weights=str(tmp_path / file), reinitialize=["head"]))
    assert torch.equal(flatten(model.body), flatten(source.body))


def test_a_pickled_model_is_refused(tmp_path):
    torch.save(model := build_model(ModelConfig(), task(3), 0), tmp_path / "w.pt")
    with pytest.raises(SwagError, match="could run code"):
        load_pretrained(model, ModelConfig(weights=str(tmp_path / "w.pt")))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "mpl"}, "Did you mean 'mlp'"),
        ({"args": {"hiden": [3]}}, "Did you mean 'hidden'"),
        ({"name": "cnn"}, r"doesn't take this data's inputs of shape \(4,\)"),
        ({"name": "no_such_module:f"}, "No module named"),
        ({"name": "torch.nn:Linaer"}, "Did you mean 'Linear'"),
    ],
)
def test_a_wrong_model_is_named(settings, message):
    with pytest.raises(SwagError, match=message):
        build_model(ModelConfig(**settings), task(3), 0)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_quantised_weights_are_refused_also_without_their_scales(tmp_path, dtype):
    model = torch.nn.Linear(2, 2, bias=False)
    state = {"weight": torch.ones(2, 2).to(dtype), "weight_scale": torch.ones(1)}
    safetensors.torch.save_file(state, file := tmp_path / "w.safetensors")
    with pytest.raises(SwagError, match="has quantised weights"):
        load_pretrained(model, ModelConfig(weights=str(file), reinitialize=["weight_scale"]))


def test_no_recipe_for_a_user_s_images_mirrors_them():
    for recipe in ("image-folder", "pretrained-image", "segmentation"):
        assert not load_config(recipe).data.augment.flip


def test_the_recipe_for_images_shifts_them_only_if_their_target_is_a_class(images, tmp_path):
    positions = pack_arrays(tmp_path / "p", {"train": (np.ones((20, 6, 6)), np.arange(20) / 2)})
    configs = [
        settings_for_data(load_config("image-folder", [f"data.source={source}"]))
        for source in (images, positions)
    ]
    assert [config.data.augment.crop for config in configs] == [2, 0]

"""Shards as WebDataset's users have them."""

import io
import tarfile
from collections import Counter

import numpy as np
import pytest
import webdataset
from PIL import Image, ImageFile

from swag_dist import Predictor, SwagError
from swag_dist.inference.ensembles import splits
from swag_dist.inference.ensembles.draws import PosteriorDraws
from swag_dist.training.config.load import change
from swag_dist.training.data import in_place, statistics
from swag_dist.training.data import shards as shard_files
from swag_dist.training.data.index import fingerprint
from swag_dist.training.data.kinds.images import files as image_files
from swag_dist.training.data.patterns import expand
from swag_dist.training.data.prepare import prepare_data
from tests.support.runs import CNN, command, complete, image_arrays, results_of, small
from tests.training.data.test_packing import encoded, everything, write_tar

NAMES = ["cat", "dog", "émeu"]
ALL_FOR_TRAINING = {"data.validation": 0, "data.test": 0}


def written(folder, sample, count=60, per_shard=20, suffix="tar"):
    """With webdataset's own writer. `sample(x, y)` gives an example's fields."""
    folder.mkdir(exist_ok=True)
    x, y = image_arrays(count, 0)
    order = np.random.default_rng(0).permutation(count)
    pattern = f"{folder}/train-%03d.{suffix}"
    with webdataset.ShardWriter(pattern, maxcount=per_shard, verbose=0) as writer:
        for index in order:
            writer.write({"__key__": f"dir/{index:05d}"} | sample(x[index], int(y[index])))
    return x[order], y[order]


def pixels(examples):
    if examples["x"].dtype != object:
        return examples["x"]
    return np.array([np.asarray(image_files.open_image(x))[..., 0] for x in examples["x"]])


@pytest.mark.parametrize(
    ("sample", "settings", "classes"),
    [
        (lambda x, y: {"png": x, "cls": y}, {}, "012"),
        (lambda x, y: {"input.png": x, "output.cls": y}, {}, "012"),
        (lambda x, y: {"png": x, "seg.png": 0 * x, "cls": y, "txt": "note"}, {}, "012"),
        (lambda x, y: {"png": x, "cls": y, "m.png": 0 * x, "m.json": {}}, {}, "012"),
        (
            lambda x, y: {"png": x, "json": y, "m.png": 0 * x, "m.json": 0},
            {"data.label": "json"},
            "012",
        ),
        (lambda x, y: {"l.png": 0 * x, "r.png": x, "cls": y}, {"data.input": "r.png"}, "012"),
        (lambda x, y: {"png": x, "json": {"label": y}}, {"data.label": "json.label"}, "012"),
        (lambda x, y: {"npy": x, "y.npy": np.array([y])}, {"data.label": "y.npy"}, "012"),
        (lambda x, y: {"npy": x, "txt": f"{NAMES[y]}\r\n"}, {"data.label": "txt"}, NAMES),
        (lambda x, y: {"png": x, "cls": f"\ufeff{NAMES[y]}".encode()}, {}, NAMES),
        (
            lambda x, y: {"png": x, "meta.json": {"Tags": [{"Name": NAMES[y]}]}},
            {"data.label": "meta.json.Tags.0.Name"},
            NAMES,
        ),
    ],
)
@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_samples_are_read_as_they_were_written(tmp_path, sample, settings, classes, suffix):
    x, y = written(tmp_path, sample, suffix=suffix)
    dataset = prepare_data(small(tmp_path / "train-*", tmp_path, ALL_FOR_TRAINING | settings))
    examples = everything(dataset, "train")
    assert dataset.spec.classes == list(classes)
    assert np.array_equal(pixels(examples), x) and np.array_equal(examples["y"], y)


def test_stray_files_and_files_out_of_order_change_nothing(tmp_path):
    images = [encoded(Image.new("L", (4, 4), shade), "PNG") for shade in range(3)]
    entries = [("README.md", b"#"), ("LICENSE", b""), ("._0.png", b"?"), ("__meta__/a.json", b"")]
    entries += [(f"./{i}.PNG", image) for i, image in enumerate(images)] + [("stats.json", b"{}")]
    write_tar(tmp_path / "a.tar", entries + [(f"./{i}.json", b'{"y": %d}' % i) for i in (2, 0, 1)])
    config = small(tmp_path / "a.tar", tmp_path, ALL_FOR_TRAINING | {"data.label": "json.y"})
    examples = everything(prepare_data(config), "train")
    assert pixels(examples)[:, 0, 0].tolist() == examples["y"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("offset", "task"), [(0.5, None), (-7, "regression")])
def test_numbers_make_a_regression(tmp_path, offset, task):
    _, y = written(tmp_path, lambda x, y: {"png": x, "json": {"age": y + offset}})
    dataset = prepare_data(small(tmp_path, tmp_path, {"data.label": "json.age", "task": task}))
    targets = np.concatenate([everything(dataset, split)["y"] for split in dataset.splits])
    assert dataset.spec.classes is None and sorted(targets) == sorted(y + offset)


@pytest.mark.parametrize(
    ("sample", "label", "message"),
    [
        (lambda x, y: {"png": x, "json": {"label": y}}, None, "has json, png.*set data.label"),
        (lambda x, y: {"png": x, "json": {"label": y}}, "json.lable", "Did you mean 'label'"),
        (lambda x, y: {"png": x, "json": {"label": None}}, "json.label", "not None"),
        (lambda x, y: {"png": x, "json": {"label": [y, y]}}, "json.label", "should be a class's"),
        (lambda x, y: {"png": x, "json": b"{"}, "json.label", "can't be read as a label"),
        (lambda x, y: {"png": x, "cls": -1}, None, "has the label -1"),
        (lambda x, y: {"l.png": x, "r.png": x, "cls": y}, None, "data.input"),
        (lambda x, y: {"png": x, "cls": y, "extra.pyd": {}}, None, "pickle"),
        (lambda x, y: {"avif": b"?", "json": {"label": y}}, "json.label", "has avif, json"),
        (
            lambda x, y: {"png": x, "cls": y, "1.png": x, "1.cls": y, "m.png": x},
            None,
            "needs one .cls",
        ),
        (lambda x, y: {"txt": "only text"}, None, "holds no examples"),
    ],
)
def test_a_sample_that_can_t_be_used_is_named(tmp_path, sample, label, message):
    written(tmp_path, sample, count=4)
    with pytest.raises(SwagError, match=message):
        prepare_data(small(tmp_path / "*.tar", tmp_path, {"data.label": label}))


@pytest.mark.parametrize("lost", [1, 9, 200])
def test_a_cut_compressed_shard_is_an_error(tmp_path, lost):
    written(tmp_path, lambda x, y: {"png": x, "cls": y}, suffix="tar.gz")
    (shard := tmp_path / "train-001.tar.gz").write_bytes(shard.read_bytes()[:-lost])
    with pytest.raises(SwagError, match=r"train-001\.tar\.gz is cut"):
        prepare_data(small(tmp_path, tmp_path))


def test_tars_that_webdataset_would_read_only_in_part_are_refused(tmp_path):
    written(tmp_path, lambda x, y: {"png": x, "cls": y})
    (tmp_path / "joined.tar").write_bytes((tmp_path / "train-000.tar").read_bytes() * 2)
    with tarfile.open(tmp_path / "train-001.tar", "a") as tar:
        link = tarfile.TarInfo("copy.png")
        link.type, link.linkname = tarfile.LNKTYPE, "dir/00000.png"
        tar.addfile(link)
    for name, message in {"joined.tar": "joined with cat", "train-001.tar": "is a link"}.items():
        with pytest.raises(SwagError, match=message):
            prepare_data(small(tmp_path / name, tmp_path))


def test_a_feature_that_varies_only_in_a_few_shards_is_not_taken_for_constant(tmp_path):
    rare = iter(np.arange(40) == 1)
    written(tmp_path, lambda x, y: {"npy": np.array([y, next(rare)], float), "cls": y}, 40, 1)
    assert prepare_data(small(tmp_path, tmp_path, ALL_FOR_TRAINING)).spec.std[1] > 0


def test_patterns_name_what_webdataset_and_the_shell_would(tmp_path):
    root = tmp_path / "set [v2]"
    for name in ("a/0.tar", "a/1.tar", "a/1.json", "a/._1.tar", "b/0.tgz", "note.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    for pattern, expected in {
        "a": "a/0.tar a/1.tar",
        "a/*": "a/0.tar a/1.tar",
        "*/0.t*": "a/0.tar b/0.tgz",
        "{b,a}/[0].*": "b/0.tgz a/0.tar",
        f"a/{{1..0}}.tar::{root}/b/?.tgz": "a/1.tar a/0.tar b/0.tgz",
    }.items():
        folder, paths = expand(f"{root}/{pattern}")
        assert [str(folder / path) for path in paths] == [f"{root}/{p}" for p in expected.split()]
    for pattern, message in {
        "c-*.tar": "matches no",
        "**/*.tar": "each level",
        "{0..999999}.tar": "more than",
    }.items():
        with pytest.raises(SwagError, match=message):
            expand(f"{root}/{pattern}")
    with pytest.raises(SwagError, match="would run a command"):
        prepare_data(small(f"{root}/a/0.tar::pipe:cat x.tar", tmp_path))


def test_the_index_decodes_only_a_sample_and_is_kept(tmp_path, monkeypatch):
    written(tmp_path, lambda x, y: {"png": x, "cls": y})
    decoded, load = set(), ImageFile.ImageFile.load
    monkeypatch.setattr(statistics, "DECODED_FILES", 5)
    monkeypatch.setattr(
        ImageFile.ImageFile,
        "load",
        lambda self: (self.fp and decoded.add(self.fp.getvalue())) or load(self),
    )
    first = prepare_data(config := small(tmp_path / "*.tar", tmp_path))
    assert len(decoded) == 5 and first.spec.input_shape == (3, 6, 6)
    monkeypatch.setattr(in_place, "fetch", None)  # another split needs no second survey
    assert prepare_data(change(config, {"data.seed": 1})).splits != first.splits
    monkeypatch.setattr(shard_files, "fetch", None)
    assert prepare_data(config).splits == first.splits


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_header_gives_the_size_of_the_upright_image(kind):
    (exif := Image.Exif())[274] = 6
    content = encoded(Image.new("RGB", (5, 3)), kind, exif=exif)
    assert image_files.image_size(content) == image_files.open_image(content).size == (3, 5)


def test_an_image_that_is_broken_behind_its_header_is_named_when_it_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "DECODED_FILES", 1)
    written(tmp_path, lambda x, y: {"png": x, "cls": y})
    noise = Image.fromarray(image_arrays(1, 0)[0][0])
    write_tar(tmp_path / "z.tar", [("bad.png", encoded(noise, "PNG")[:60]), ("bad.cls", b"0")])
    config = small(tmp_path / "*.tar", tmp_path, {"data.validation": 0, "data.test": 1})
    with pytest.raises(SwagError, match=r"bad\.png in .*z\.tar is broken"):
        complete(config)


@pytest.mark.long
def test_a_glob_with_json_labels_trains_and_predicts_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = written(
        tmp_path / "shards", lambda x, y: {"png": x, "json": {"kind": NAMES[y]}}, 900, 300
    )
    settings = ["data.source=shards/train-*.tar", "data.label=json.kind", "tracking.enabled=false"]
    command(
        "train",
        "digits",
        *settings,
        "train.epochs=6",
        "swag.start_epoch=2",
        "swag.max_rank=3",
        "--no-ray",
    )
    assert results_of("runs/digits")["test"]["swag"]["accuracy"] > 0.7
    frame = Predictor("runs/digits").predict([Image.fromarray(image) for image in x])
    assert (frame["label"] == np.array(NAMES)[y]).mean() > 0.7


@pytest.mark.long
def test_a_draw_reads_at_most_twice_the_bytes_that_it_uses(tmp_path, monkeypatch):
    written(tmp_path / "shards", lambda x, y: {"png": x, "cls": y}, 2000, 100)
    streamed = {"data.memory_mb": 0.005, "evaluate.memory_mb": 0.03, "train.epochs": 1}
    streamed |= {"swag.start_epoch": 0, "evaluate.num_samples": 3}
    config = small(tmp_path / "shards/*.tar", tmp_path, CNN | streamed)
    monkeypatch.setattr(splits, "SAMPLE_VALUES", 256)  # calibrate on 64 of the 200, as if huge
    results, example_bytes = (
        complete(config),
        (tmp_path / "shards/train-000.tar").stat().st_size / 100,
    )

    seen, fetch, fill = Counter(), shard_files.fetch, PosteriorDraws.fill
    statistics_of = splits.Scorer.statistics

    def counting(name, function, size):
        def counted(*arguments):
            result = function(*arguments)
            seen[name] += size(result)
            return result

        return counted

    monkeypatch.setattr(shard_files, "fetch", counting("read", fetch, len))
    monkeypatch.setattr(splits.Scorer, "statistics", counting("scored", statistics_of, len))
    monkeypatch.setattr(PosteriorDraws, "fill", counting("draws", fill, lambda _: 1))
    assert complete(config, trains=False)["test"] == results["test"]
    assert seen["draws"] > 20 and seen["read"] < 2 * seen["scored"] * example_bytes


def test_held_out_rows_are_those_of_version_1(tmp_path):
    """Release d832c44 held out these rows, and its runs on such shards must go on with the same."""
    entries = []
    for index in range(12):
        np.save(array := io.BytesIO(), np.full(2, float(index)))
        entries += [(f"v.{index}.npy", array.getvalue()), (f"v.{index}.cls", b"%d" % (index % 2))]
    write_tar(tmp_path / "0.tar", entries[:14])
    write_tar(tmp_path / "1.tar", entries[14:])
    dataset = prepare_data(small(tmp_path, tmp_path, {"data.validation": 3, "data.test": 2}))
    rows = {split: everything(dataset, split)["x"][:, 0].tolist() for split in dataset.splits}
    assert rows == {"train": [2, 3, 6, 7, 9, 10, 11], "validation": [0, 4, 5], "test": [1, 8]}
    assert fingerprint(dataset) == "77d70858e82d"

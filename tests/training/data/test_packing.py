import gzip
import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import webdataset
from PIL import Image

from swag_dist import SwagError
from swag_dist.core.store.location import Location
from swag_dist.training.data import built_in
from swag_dist.training.data.examples import join
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.kinds.images import files as image_files
from swag_dist.training.data.prepare import prepare_data
from swag_dist.training.data.shards import read_shard
from tests.support.runs import command, image_arrays, pack_arrays, small


def everything(dataset, split):
    shards = dataset.splits[split]
    return join([read_shard(shards, record, dataset.spec) for record in shards.records])


def opened(folder):
    return Dataset.open(Location.of(folder))


def test_the_split_is_exact_seeded_and_disjoint_and_statistics_are_the_training_set_s(tmp_path):
    x = np.arange(3000.0)[:, None] + 1e9
    np.savez_compressed(tmp_path / "a.npz", X=x, y=x[:, 0] * 2)
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        command(
            "pack",
            tmp_path / "a.npz",
            "--out",
            tmp_path / name,
            "--validation-size",
            500,
            "--seed",
            seed,
        )
    a, b, c = (opened(tmp_path / name) for name in "abc")
    parts = {split: everything(a, split)["x"][:, 0] for split in a.splits}
    assert {split: len(part) for split, part in parts.items()} == {
        "train": 2200,
        "validation": 500,
        "test": 300,
    }
    assert sorted(np.concatenate(list(parts.values()))) == x[:, 0].tolist()
    assert a.splits["train"].records == b.splits["train"].records != c.splits["train"].records
    assert a.spec.std == pytest.approx([parts["train"].std()])
    assert a.spec.target_mean == pytest.approx(2 * parts["train"].mean(), rel=1e-12)


def test_the_webdataset_package_reads_our_shards(images):
    shards = sorted(map(str, images.glob("train-*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    assert np.array_equal(
        np.concatenate([s["x.npy"] for s in samples]), everything(opened(images), "train")["x"]
    )


@pytest.mark.parametrize("damage", ["cut", "flip", "delete"])
def test_a_cut_altered_or_missing_shard_is_named(tmp_path, damage):
    file = pack_arrays(tmp_path / "p", {"train": image_arrays(50, 0)}) / "train-00000.tar"
    content = bytearray(file.read_bytes())
    content[700] ^= damage == "flip"
    file.write_bytes(content[:512] if damage == "cut" else content)
    if damage == "delete":
        file.unlink()
    with pytest.raises(SwagError, match=file.name):
        everything(prepare_data(small(tmp_path / "p", tmp_path)), "train")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.r_[np.ones((2999, 2)), [[1, np.nan]]], "y": np.ones(3000)}, "row 2999"),
        ({"x": np.ones((5, 2)), "y": np.ones(4)}, "same number of rows"),
        ({"x": np.array([[{}]] * 5), "y": np.ones(5)}, "pickle"),
        ({"x": np.ones((5, 2)), "label": np.ones(5)}, "--target"),
    ],
)
def test_bad_arrays_are_named_and_leave_nothing_behind(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(SwagError, match=message):
        command("pack", tmp_path / "a.npz", "--out", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


def test_packing_never_overwrites(images, tmp_path):
    (tmp_path / "train-00000.tar").write_text("someone's own")
    for out in (images, tmp_path):
        with pytest.raises(SwagError, match="isn't empty"):
            command("pack", "digits", "--out", out)


def test_split_folders_are_never_taken_for_classes(tmp_path):
    for shade, name in enumerate(("Training/cat", "Training/dog", "Testing/cat", "Testing/dog")):
        (tmp_path / "in" / name).mkdir(parents=True)
        Image.new("L", (4, 4), shade).save(tmp_path / "in" / name / "a.png")
    command("pack", tmp_path / "in", "--out", tmp_path / "out")
    assert opened(tmp_path / "out").spec.classes == ["cat", "dog"]
    (tmp_path / "in/unlabelled").mkdir()
    with pytest.raises(SwagError, match="aren't just train, val and test"):
        command("pack", tmp_path / "in", "--out", tmp_path / "again")


def encoded(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def test_images_as_people_save_them_decode_alike():
    upright = Image.fromarray(np.repeat([[40] * 16 + [200] * 16], 16, 0).astype(np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    variants = [
        encoded(upright, "PNG"),
        encoded(upright.convert("RGBA"), "PNG"),
        encoded(upright.convert("P"), "GIF"),
        encoded(upright.convert("RGB").convert("CMYK"), "JPEG", quality=98),
        encoded(upright.rotate(90, expand=True), "JPEG", quality=98, exif=exif),
        encoded(Image.fromarray(np.asarray(upright).astype(np.uint16) * 257), "PNG"),
    ]
    for content in variants:
        array = image_files.to_array(image_files.open_image(content), (3, 16, 32))
        assert np.abs(array.astype(int) - np.asarray(upright)).max() <= 2
    with pytest.raises(SwagError, match="no known range"):
        image_files.open_image(encoded(upright.convert("F"), "TIFF"))
    with pytest.raises(SwagError, match="80,000,000 pixels"):
        image_files.open_image(encoded(Image.new("1", (9000, 9000)), "PNG"))


def test_a_folder_keeps_odd_names_skips_hidden_files_and_names_broken_images(tmp_path):
    for label, shade in (("big cats", 10), ("v1.2", 250)):
        (folder := tmp_path / "in" / label).mkdir(parents=True)
        for name in ("a.1.JPG", "a.2.jpg", "b c.png", "d.bmp", "e.Jpeg"):
            Image.new("L", (8, 8), shade).save(folder / name)
        for stray in (".DS_Store", "._a.jpg", "Thumbs.db"):
            (folder / stray).write_text("x")
    command("pack", tmp_path / "in", "--random-split", "--out", tmp_path / "out")
    dataset = opened(tmp_path / "out")
    assert dataset.spec.classes == ["big cats", "v1.2"] and dataset.spec.input_shape == (3, 8, 8)
    examples = join([everything(dataset, split) for split in dataset.splits])
    shades = [image_files.open_image(content).getpixel((0, 0))[0] for content in examples["x"]]
    assert sorted(zip(examples["y"], shades, strict=True)) == [(0, 10)] * 5 + [(1, 250)] * 5
    (folder / "cut.png").write_bytes((folder / "b c.png").read_bytes()[:50])
    (folder / "photo.heic").write_text("x")
    with pytest.raises(SwagError, match=r"(?s)2 of the files.*cut\.png.*photo\.heic"):
        command("pack", tmp_path / "in", "--out", tmp_path / "again")


def write_tar(path, entries):
    with tarfile.open(path, "w") as tar:
        for name, content in entries:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))


def own_shards(folder, kind="png"):
    for shard in range(2):
        entries = []
        for index in range(10):
            array = np.full((4, 4), 10 * shard + index, np.uint8)
            np.save(npy := io.BytesIO(), array)
            content = npy.getvalue() if kind == "npy" else encoded(Image.fromarray(array), "PNG")
            entries += [
                (f"img.{index}.{kind}", content),
                (f"img.{index}.cls", b"%d\n" % (index % 3)),
            ]
        write_tar(folder / f"s-{shard:02d}.tar", entries)
    return f"{folder}/s-{{00..01}}.tar"


@pytest.mark.parametrize("kind", ["png", "npy"])
def test_existing_shards_are_used_in_place_with_dots_in_their_keys(tmp_path, kind):
    dataset = prepare_data(
        small(own_shards(tmp_path, kind), tmp_path / "runs", {"data.validation": 4})
    )
    assert {name: s.examples for name, s in dataset.splits.items()} == {
        "train": 14,
        "validation": 4,
        "test": 2,
    }
    examples = join([everything(dataset, split) for split in dataset.splits])
    values = [
        x[0, 0] if kind == "npy" else image_files.open_image(x).getpixel((0, 0))[0]
        for x in examples["x"]
    ]
    assert sorted(values) == list(range(20))
    assert [value % 10 % 3 for value in values] == examples["y"].tolist()
    assert not list((tmp_path / "runs").rglob("train*.tar"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: f.write_bytes(f.read_bytes()[:4096]), r"s-01\.tar is cut"),
        (
            lambda f: f.write_bytes(f.read_bytes()[:2048] + b"x" * 9 + f.read_bytes()[2057:]),
            r"s-01\.tar is cut",
        ),
        (lambda f: write_tar(f, [("a.pyd", b"x"), ("a.cls", b"1")]), "pickle"),
        (
            lambda f: write_tar(f, [("a.png", b"x"), ("a.cls", b"1")]),
            r"a\.png in .*s-01\.tar is broken",
        ),
        (lambda f: write_tar(f, [("a.png", b"x")]), "needs one .cls"),
        (lambda f: f.unlink(), r"s-01\.tar is missing"),
    ],
)
def test_a_bad_shard_in_place_is_named(tmp_path, spoil, message):
    pattern = own_shards(tmp_path)
    spoil(tmp_path / "s-01.tar")
    with pytest.raises(SwagError, match=message):
        prepare_data(small(pattern, tmp_path / "runs"))


def test_a_shard_rewritten_at_the_same_size_is_indexed_again(tmp_path):
    config, shard = small(own_shards(tmp_path, "npy"), tmp_path / "runs"), tmp_path / "s-01.tar"
    assert len(prepare_data(config).spec.classes) == 3
    shard.write_bytes(shard.read_bytes().replace(b"2\n\0", b"3\n\0"))
    assert len(prepare_data(config).spec.classes) == 4


def test_pipe_is_refused(tmp_path):
    with pytest.raises(SwagError, match="would run a command"):
        prepare_data(small("pipe:cat x.tar", tmp_path))


def test_some_classes_are_kept_and_the_others_are_out_of_domain(images, tmp_path):
    whole, part = opened(images), prepare_data(small(images, tmp_path, {"data.classes": [0, "2"]}))
    test = everything(whole, "test")
    assert part.spec.classes == ["0", "2"]
    assert np.array_equal(everything(part, "ood")["x"], test["x"][test["y"] == 1])
    assert np.array_equal(everything(part, "test")["y"], test["y"][test["y"] != 1] // 2)


def test_fashion_mnist_is_downloaded_and_checksummed(tmp_path, monkeypatch):
    x, y = np.zeros((20, 28, 28), np.uint8), np.arange(20, dtype=np.uint8) % 10
    for name in built_in.FASHION_SHA256:
        content = bytes(16) + x.tobytes() if "images" in name else bytes(8) + y.tobytes()
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
        monkeypatch.setitem(built_in.FASHION_SHA256, name, hashlib.sha256(content).hexdigest())
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(built_in, "FASHION_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(built_in, "FASHION_PACKAGE", tmp_path / "absent")
        dataset = prepare_data(small("fashion-mnist", tmp_path))
        server.shutdown()
    assert dataset.spec.classes[9] == "Ankle boot" and dataset.splits["test"].examples == 20
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(b"other"))
    with pytest.raises(SwagError, match=f"{name}.gz isn't the published"):
        built_in.built_in("fashion-mnist", str(tmp_path))

import json
import subprocess
import sys

import pyarrow as pa
import pytest
import torch
from torch import nn

from swag_dist import SWAG, Posterior, SwagError
from swag_dist.core.store import documents, location
from swag_dist.core.store.location import Location
from swag_dist.core.store.snapshot import FORMAT
from tests.support import dense
from tests.support.dense import Bag, close, fit, walk


@pytest.fixture
def saved(tmp_path):
    fit(nn.BatchNorm1d(50), walk(5, 100), 3).save(tmp_path)
    return tmp_path


def test_pyarrow_alone_reads_a_snapshot(saved):
    (chain,) = json.loads((saved / "manifest.json").read_text())["chains"]

    def read(shards):
        tables = [pa.ipc.open_file(saved / shard["path"]).read_all() for shard in shards]
        return torch.tensor(pa.concat_tables(tables)["value"].to_pylist())

    close(read(chain["m2"]) / chain["count"], walk(5, 100).var(0, correction=0))
    assert [column["collection"] for column in chain["columns"]] == [3, 4, 5]
    close(read(chain["columns"][0]["shards"]), dense.deviations(walk(5, 100), 3)[0])


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("kind", ["*mean*", "*m2*", "*column*", "*rest*", "manifest.json"])
@pytest.mark.parametrize(
    "damage",
    [
        flip,
        lambda f: f.unlink(),
        lambda f: f.write_bytes(f.read_bytes()[:-9]),
        lambda f: f.write_text(""),
    ],
)
def test_a_cut_altered_or_missing_file_is_named(saved, kind, damage):
    file = next(saved.rglob(kind))
    damage(file)
    with pytest.raises(SwagError, match=file.name):
        Posterior.load(saved)


def test_a_newer_format_is_neither_read_nor_replaced(saved):
    file = saved / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    for action in (Posterior.load, fit(Bag((2,)), walk(2, 2)).save):
        with pytest.raises(SwagError, match=r"manifest\.json has format version 99.*Upgrade"):
            action(saved)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["chains"][0]["mean"][0].update(path="../other.arrow"), "outside the folder"),
        (lambda m: m["chains"][0]["mean"][0].update(stop=99), "don't cover"),
        (lambda m: m.pop("parameters"), "malformed"),
        (lambda m: m.update(dtype="load"), "malformed"),
    ],
)
def test_a_well_summed_but_wrong_manifest_is_refused(saved, edit, message):
    file = Location.of(saved / "manifest.json")
    manifest = FORMAT.read(file)
    edit(manifest)
    FORMAT.write(file, manifest)
    with pytest.raises(SwagError, match=message):
        Posterior.load(saved)


def test_an_oversized_manifest_is_refused_unread(saved):
    with open(saved / "manifest.json", "ab") as file:
        file.truncate(documents.MAX_DOCUMENT_BYTES + 1)
    with pytest.raises(SwagError, match="limit is 64 MiB"):
        Posterior.load(saved)


def test_saving_again_writes_only_new_columns_and_deletes_only_its_own_files(tmp_path):
    model = Bag((4,))
    swag = fit(model, walk(4, 4), 3)
    swag.save(tmp_path)
    (tmp_path / "shards/notes.txt").write_text("mine")
    before = set(tmp_path.glob("shards/*column*"))
    swag.collect()
    swag.save(tmp_path)
    after = set(tmp_path.glob("shards/*column*"))
    assert (len(after), len(after - before)) == (3, 1)
    assert len(list(tmp_path.glob("shards/*"))) == 3 + 3 + 1
    after.pop().unlink()
    swag.save(tmp_path)
    assert torch.equal(Posterior.load(tmp_path).deviations, swag.posterior().deviations)


def test_a_fault_at_each_write_in_turn_leaves_a_snapshot_that_loads(tmp_path, monkeypatch):
    real, iterates = location.write_atomically, walk(6, 4)
    for failing in range(1, 7):  # mean, M2, two columns, the rest, the manifest
        folder, model, writes = tmp_path / str(failing), Bag((4,)), iter(range(1, 99))
        swag = fit(model, iterates[:4], 3)
        swag.save(folder)
        for iterate in iterates[4:]:
            dense.assign(model, iterate)
            swag.collect()

        def full_disk(sink):
            sink.write(b"half")
            raise OSError(28, "No space left on device")

        def write(path, produce, durable, writes=writes, failing=failing):
            return real(path, full_disk if next(writes) == failing else produce, durable)

        with monkeypatch.context() as patch:
            patch.setattr(location, "write_atomically", write)
            with pytest.raises(SwagError, match="No space left"):
                swag.save(folder)
        close(Posterior.load(folder).deviations, dense.deviations(iterates[:4], 3))
        swag.save(folder)
        close(Posterior.load(folder).deviations, dense.deviations(iterates, 3))
        assert len(list(folder.glob("shards/*"))) == 6


def test_collection_goes_on_from_a_snapshot(tmp_path):
    iterates, model = walk(9, 4), Bag((4,))
    fit(model, iterates[:5], 3).save(tmp_path)
    swag = SWAG(model, 3)
    swag.load(tmp_path)
    for iterate in iterates[5:]:
        dense.assign(model, iterate)
        swag.collect()
    assert torch.equal(swag.posterior().sample(0), fit(model, iterates, 3).posterior().sample(0))


def test_the_library_needs_only_torch_numpy_and_pyarrow_and_unpickles_nothing(saved):
    code = f"""
import sys, torch
for name in "ray mlflow pydantic yaml pandas scipy sklearn webdataset rich psutil PIL".split():
    sys.modules[name] = None
unpickled = []
sys.addaudithook(lambda event, args: event == "pickle.find_class" and unpickled.append(args))
from swag_dist import SWAG, Posterior
model = torch.nn.BatchNorm1d(50)
Posterior.load({str(saved)!r}).sample_into(model, 0)
SWAG(model).save({str(saved / "again")!r})
assert not unpickled
"""
    result = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()

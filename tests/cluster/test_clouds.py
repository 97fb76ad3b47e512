"""`gs://` and `abfs://`, on emulators if they are on the PATH. The other tests use S3."""

import base64
import hmac
import os
import shutil
import socket
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest

from swag_dist import Predictor
from swag_dist.core.store.location import Location
from tests.cluster.jobs import started
from tests.support.runs import cli
from tests.support.servers import free_port, wait_for
from tests.training.data.test_webdataset import written

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@contextmanager
def emulator(command, port, folder, env=None):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with started(command, folder / "emulator.log", env):
        wait_for(listens, 60)
        yield


@pytest.fixture
def gs(tmp_path):
    port = free_port()
    command = ["gcp-storage-emulator", "start", "--host=127.0.0.1", f"--port={port}"]
    with emulator([*command, "--in-memory", "--default-bucket=bucket"], port, tmp_path):
        yield Location.of(f"gs://anonymous@bucket?endpoint_override=127.0.0.1:{port}&scheme=http")


@pytest.fixture
def abfs(tmp_path):
    """With a shared access signature, so that the client looks for no other credentials."""
    port, key = free_port(), os.urandom(48)
    grant = {"sp": "rwdlac", "ss": "b", "srt": "sco", "se": "2099-01-01", "sv": "2019-12-12"}
    signed = "account\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n".format(**grant)
    grant["sig"] = base64.b64encode(hmac.digest(key, signed.encode(), "sha256")).decode()
    command = ["azurite-blob", "--blobHost=127.0.0.1", f"--blobPort={port}", "--silent"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"]
    env = os.environ | {"AZURITE_ACCOUNTS": f"account:{base64.b64encode(key).decode()}"}
    with emulator(command, port, tmp_path, env):
        root = Location.of(
            f"abfs://account@127.0.0.1:{port}/box?enable_tls=false&{urlencode(grant)}"
        )
        root.filesystem()[0].create_dir("box")
        yield root


@pytest.mark.parametrize("store", ["gs", "abfs"])
def test_a_run_reads_its_shards_from_the_store_and_is_kept_there(store, request, job, tmp_path):
    root = request.getfixturevalue(store)
    x, _ = written(tmp_path / "shards", lambda x, y: {"npy": x, "cls": y}, 300, 100)
    Location.of(tmp_path / "shards").copy_tree(root / "shards")
    # Azurite can't delete a folder with a signature, so there the run is only copied to the store.
    storage = root if store == "gs" else Location.of(tmp_path)
    settings = [f"data.source={(root / 'shards/train-*.tar').uri}", f"run.storage={storage.uri}"]
    settings += ["model.args.pause=0", "train.epochs=6", "tracking.enabled=false"]
    output = cli("train", job, *settings, "--no-ray")
    if storage != root:
        (storage / "job").copy_tree(root / "job")
        secret = root.query.partition("sig=")[2]
        assert secret not in output + (root / "job/config.yaml").read_bytes().decode()
    assert len(Predictor((root / "job").uri, trust_code=True).predict(x)) == 300

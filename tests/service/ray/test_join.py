import socket

import pytest

from swag_dist.errors import UsageError
from swag_dist.service.ray.cluster import connected, join_settings
from tests.support.runs import command
from tests.support.servers import free_port

REACHES_OUT = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_only_a_head_that_listens_on_loopback_alone_is_joined_there(host):
    with socket.create_server(("127.0.0.1", 0)) as head:
        port = head.getsockname()[1]
        assert join_settings(f"{host}:{port}")[REACHES_OUT] == "0"
        with socket.create_server(("127.0.0.2", port)):  # as if it listened on every interface
            assert REACHES_OUT not in join_settings(f"{host}:{port}")


@pytest.mark.parametrize("address", ["head", "head:", ":6379", "head:port", "head:99999", "[::1"])
def test_an_address_without_a_host_and_a_port_is_named(address):
    with pytest.raises(UsageError, match="an address is the head's host:port"):
        join_settings(address)


def test_training_is_refused_where_no_head_answers(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    settings = [f"run.storage={tmp_path}", "tracking.enabled=false"]
    with pytest.raises(UsageError, match=f"at {address} can't be joined: Connection refused"):
        command("train", "digits", *settings, f"scaling.address={address}")


def test_a_cluster_of_another_version_is_refused_with_both(monkeypatch):
    import ray
    from ray._private.utils import check_version_info

    older = {"ray_version": "2.55.0", "python_version": "3.11.7"}
    monkeypatch.setattr(ray, "init", lambda *_, **__: check_version_info(older, "node"))
    with socket.create_server(("127.0.0.1", 0)) as head:
        joined = connected(f"127.0.0.1:{head.getsockname()[1]}", 1, False)
        with pytest.raises(UsageError, match=f"Ray: 2.55.0 .* Ray: {ray.__version__}"), joined:
            pass

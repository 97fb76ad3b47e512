"""Connects to the cluster that the user names, or starts one that talks to loopback only."""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from swag_dist.errors import UsageError
from swag_dist.redaction import redact

REAL_HOME = "SWAG_DIST_HOME"
EMBEDDED = "swag_dist_embedded"  # a resource that marks a cluster which a job has started itself
_QUIET = {
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
# Without this, Ray binds the public interface, and puts that in place of a loopback address.
_STAY_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_is_connected = threading.Event()


def cluster_address(configured: str | None) -> str | None:
    """Return the address of the cluster to join, or None for an embedded one. Inside a Ray job, RAY_ADDRESS is
    set.
    """
    address = configured or os.environ.get("RAY_ADDRESS")
    if address and address.startswith(("http://", "https://", "ray://")):
        raise UsageError(
            f"{redact(address)} isn't the head's host:port, which only the cluster's own nodes "
            "can use. From outside, run: swag-dist submit --address http://HEAD:8265 ..."
        )
    return None if address == "local" else address or None


@contextmanager
def _environment(forced: Mapping[str, str], defaults: Mapping[str, str]) -> Iterator[None]:
    changes = {**{k: v for k, v in defaults.items() if k not in os.environ}, **forced}
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


@contextmanager
def loopback() -> Iterator[None]:
    """Keep Ray on loopback, and its statistics off. Ray reads some of these settings on import, so this must come
    first.
    """
    defaults = _STAY_ON_LOOPBACK | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # it polls the cloud's metadata service
        "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",  # it needs the dashboard
        "RAY_worker_niceness": "0",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    with _environment({}, defaults):
        yield


def restore_home() -> None:
    """Give a worker of the embedded cluster the user's own home, with its caches and credentials."""
    if REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[REAL_HOME]


@contextmanager
def private_home(folder: str) -> Iterator[None]:
    """Give Ray a HOME with a file that keeps its head from asking three clouds' metadata services where it is."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    with _environment({"HOME": folder, REAL_HOME: str(Path.home())}, {}):
        yield


@contextmanager
def _holding_back(signals: list[signal.Signals]) -> Iterator[None]:
    """Processes that start meanwhile never get these signals. This one gets them afterwards."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_embedded(home: str, cpus: int, verbose: bool) -> None:
    import ray

    with private_home(home):
        ray.init(
            address="local",
            num_cpus=cpus,
            resources={EMBEDDED: 1},
            include_dashboard=False,
            object_store_memory=512 << 20,
            log_to_driver=verbose,
            logging_level=logging.INFO if verbose else logging.ERROR,
        )


def _cannot_join(address: str, reason: str) -> UsageError:
    return UsageError(redact(f"The Ray cluster at {address} can't be joined: {reason}"))


def _silence(host: str, port: int) -> str | None:
    """Why nothing answers there, or None if something does."""
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def join_settings(address: str) -> dict[str, str]:
    """The environment for joining. Raises if nothing answers, where Ray would wait in silence."""
    settings = {"RAY_gcs_server_port_wait_time_s": "2"}  # tries of 40 s each, instead of 20
    if address == "auto":
        return settings
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host, port = None, None
    if not host or not port:
        raise _cannot_join(address, "an address is the head's host:port, such as HEAD:6379.")
    if reason := _silence(host, port):
        raise _cannot_join(address, f"{reason}. Check the address, and that the head is running.")
    # A head that listens on every interface answers at any loopback address.
    if host in ("localhost", "127.0.0.1") and _silence("127.0.0.2", port):
        return settings | _STAY_ON_LOOPBACK
    return settings


def _join(address: str, verbose: bool) -> None:
    import ray

    try:
        ray.init(
            address, log_to_driver=verbose, logging_level=logging.INFO if verbose else logging.ERROR
        )
    except Exception as error:  # Ray has a different kind for each way of failing
        reason = str(error).partition("\n")[0]
        if reason.endswith(
            ":"
        ):  # as for a version mismatch, where the next lines have both versions
            reason = " ".join(str(error).split())
        raise _cannot_join(address, reason or "no answer.") from None


@contextmanager
def connected(
    address: str | None, cpus: int, verbose: bool, *, outlasts_sigterm: bool = False
) -> Iterator[None]:
    """Join the cluster at `address`, or start an embedded one that offers `cpus` and ends with this context.

    A supervisor sends SIGTERM to all of a service's processes at once. With `outlasts_sigterm`, Ray's ignore
    it, so that this one can finish its requests. Ending them then takes a few seconds more.
    Inside another such context, it does nothing.
    """
    if _is_connected.is_set():
        yield
        return
    with (
        _environment({}, join_settings(address)) if address else loopback(),
        _environment({}, _QUIET),
        tempfile.TemporaryDirectory(prefix="swag-dist-home-") as home,
    ):
        import ray

        on_terminate = signal.getsignal(signal.SIGTERM)
        try:
            if address:
                _join(address, verbose)
            else:
                with _holding_back([signal.SIGTERM] * outlasts_sigterm):
                    _start_embedded(home, cpus, verbose)
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's own prints what looks like a crash
            _is_connected.set()
            yield
        finally:
            _is_connected.clear()
            ray.shutdown()

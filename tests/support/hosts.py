"""Several hosts on this machine: network namespaces on a bridge, with no route out."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.servers import kill_tree, wait_for


@contextmanager
def _namespaces(*kinds):
    """They last as long as a process that does nothing. Gives the prefix of a command in them."""
    command = ["unshare", *kinds, "sh", "-c", "echo ready && exec sleep infinity"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"ready\n"
            yield holder.pid, ["nsenter", f"--target={holder.pid}", *kinds]
        finally:
            holder.kill()


class Host:
    """It has its own name and address, and its own folder `private`, as its home and for /tmp."""

    def __init__(self, name, address, prefix, private, logs, stack):
        self.name, self.address, self.private = name, address, private
        self._prefix, self._logs, self._stack = prefix, logs, stack
        # The settings that keep Ray and gloo on loopback don't apply here.
        kept = {k: v for k, v in os.environ.items() if k != "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"}
        self.env = kept | dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(private))
        self.env |= {"GLOO_SOCKET_IFNAME": "eth0", "PYTHONUNBUFFERED": "1"}
        self.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled:"}

    def _command(self, words):
        return [*self._prefix, "env", f"--chdir={self.private}", *map(str, words)]

    def run(self, *words, stdin=None):
        done = subprocess.run(
            self._command(words), env=self.env, input=stdin, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def python(self, code):
        return self.run(sys.executable, "-", stdin=code)

    def start(self, name, *words, until=None):
        """In the background, till the test ends. Returns the process and its log."""
        log = self._logs / f"{self.name}-{name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(self._command(words), env=self.env, stdout=file, stderr=file)
        self._stack.callback(process.wait)
        self._stack.callback(kill_tree, process.pid)
        if until:
            wait_for(lambda: until in log.read_text() or process.poll() is not None)
            assert until in log.read_text(), log.read_text()
        return process, log

    def cut_link(self):
        self.run("ip", "link", "set", "eth0", "down")


@contextmanager
def hosts(folder, *names):
    """Skips the test where namespaces can't be made."""
    trial = "unshare --net --mount --uts ip link add name switch type bridge"
    refusal = subprocess.run(trial, shell=True, text=True, capture_output=True)
    if refusal.returncode:
        pytest.skip(f"needs root, iproute2 and network namespaces: {refusal.stderr.strip()}")
    addresses = {name: f"10.77.0.{index}" for index, name in enumerate(names, 1)}
    lines = ["127.0.0.1 localhost", *(f"{address} {name}" for name, address in addresses.items())]
    (folder / "hosts").write_text("\n".join(lines) + "\n")
    with ExitStack() as stack:
        # Short, because Ray's sockets are in it.
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="", dir="/tmp")))
        _, switch = stack.enter_context(_namespaces("--net"))

        def on_switch(command):
            subprocess.run([*switch, *command.split()], check=True)

        on_switch("ip link add name switch up type bridge")
        made = []
        for name, address in addresses.items():
            pid, prefix = stack.enter_context(_namespaces("--net", "--mount", "--uts"))
            on_switch(f"ip link add name {name} type veth peer name eth0 netns {pid}")
            on_switch(f"ip link set dev {name} master switch up")
            host = Host(name, address, prefix, private, folder, stack)
            setup = [
                f"hostname {name}",
                f"mount -t tmpfs tmpfs {private}",
                f"mount --bind {folder / 'hosts'} /etc/hosts",
                f"echo '{{}}' > {private}/ray_bootstrap_config.yaml",  # no asking which cloud this is
                f"ip address add {address}/24 dev eth0",
                "ip link set dev eth0 up",
                "ip link set dev lo up",
            ]
            host.run("sh", "-ec", "; ".join(setup))
            made.append(host)
        yield made

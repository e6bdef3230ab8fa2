"""Several hosts on one machine: network namespaces that reach each other and nothing else.

    with make_hosts(2) as (first, second):
        with first.launch([*SERVE, folder, "--port", port], port) as server, first.entered():
            server.wait_until_ready()
            server.get("/health")

Without root, Linux or iproute2, every host is this machine's loopback.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from benchmarks import servers

CLONE_NEWNET = 0x40000000


@dataclass
class Host:
    name: str
    address: str = "127.0.0.1"
    namespace: int | None = None  # a descriptor

    @property
    def is_isolated(self) -> bool:
        return self.namespace is not None

    @property
    def env(self) -> dict[str, str]:
        # A process that sets its title would overwrite the environment that others can read.
        return {"TEST_HOST": self.name, "SPT_NOENV": "1", "HF_HUB_OFFLINE": "1"}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """The sockets, threads and processes that this thread makes meanwhile are the host's."""
        if self.namespace is None:
            yield
            return
        with open("/proc/thread-self/ns/net") as home:
            _enter(self.namespace)
            try:
                yield
            finally:
                _enter(home.fileno())

    @contextlib.contextmanager
    def launch(
        self, command: Sequence, port: int | None = None, env: dict[str, str] | None = None
    ) -> Iterator[servers.Server]:
        """Start a command on the host, and end it when the block ends."""
        with contextlib.ExitStack() as stack:
            with self.entered():
                server = stack.enter_context(servers.launch(command, port, self.env | (env or {})))
            yield server

    def run(
        self, command: Sequence, env: dict[str, str] | None = None, timeout: float = 300
    ) -> subprocess.CompletedProcess[str]:
        words, env = [str(word) for word in command], os.environ | self.env | (env or {})
        with self.entered():
            return subprocess.run(words, env=env, capture_output=True, text=True, timeout=timeout)

    def processes(self) -> list[psutil.Process]:
        """What `launch` and `run` started here, and all that those started."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                ours = process.environ().get("TEST_HOST") == self.name
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def ip(self, *commands: str) -> None:
        """Configure the host's network. `ip("link set eth0 down")` pulls its cable."""
        assert self.is_isolated, "this would change the machine's own network"
        with self.entered():
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def close(self) -> None:
        while left := self.processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(left, timeout=0.1)
        if self.namespace is not None:
            os.close(self.namespace)


@contextlib.contextmanager
def make_hosts(count: int = 2) -> Iterator[list[Host]]:
    """Each has `eth0`, on a switch in the first. What still runs on them at the end is killed."""
    hosts = [Host(f"minivllm-{uuid.uuid4().hex[:12]}") for _ in range(count)]
    with contextlib.ExitStack() as cleanup:
        for host in hosts:
            cleanup.callback(host.close)
        # A namespace without a name ends with its last process, even if the tests are killed.
        with contextlib.ExitStack() as names:
            if all(_add_namespace(host.name, names) for host in hosts):
                _connect(hosts)
        yield hosts


def _add_namespace(name: str, names: contextlib.ExitStack) -> bool:
    command = ["ip", "netns", "add", name]
    if not shutil.which("ip") or subprocess.run(command, capture_output=True).returncode:
        return False
    names.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
    return True


def _connect(hosts: list[Host]) -> None:
    for number, host in enumerate(hosts, 1):
        host.namespace = os.open(f"/var/run/netns/{host.name}", os.O_RDONLY)
        host.address = f"10.0.0.{number}"
    hosts[0].ip("link add eth0 type bridge")
    for number, host in enumerate(hosts[1:]):
        hosts[0].ip(
            f"link add port{number} type veth peer name eth0 netns {host.name}",
            f"link set port{number} master eth0 up",
        )
    for host in hosts:
        host.ip("link set lo up", f"address add {host.address}/24 dev eth0", "link set eth0 up")


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, CLONE_NEWNET):  # os.setns needs 3.12
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

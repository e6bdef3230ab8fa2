"""This process's one connection to Ray: to the cluster in RAY_ADDRESS, or to one of its own."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, ClassVar
from unittest.mock import patch

import ray
from ray.job_config import JobConfig

from minivllm.protocol.errors import ConfigError


class Cluster:
    """The engines of a process share it, and it closes when the last reference is dropped."""

    _open: ClassVar[weakref.WeakSet[Cluster]] = weakref.WeakSet()

    @classmethod
    def join(cls, local_cpus: int, timeout: float) -> Cluster | None:
        """None if the application has connected by itself."""
        return next(iter(cls._open), None) if ray.is_initialized() else cls(local_cpus, timeout)

    def __init__(self, local_cpus: int, timeout: float) -> None:
        address = os.environ.get("RAY_ADDRESS", "local") or "local"
        self.is_local = address == "local"
        connected: Future[None] = Future()
        closed = threading.Event()
        # Linux ends a local cluster with the thread that started it. In the main thread, Ray would
        # also take SIGTERM over, and could not be given a time limit.
        arguments = (address, local_cpus, connected, closed)
        threading.Thread(target=_hold, args=arguments, daemon=True).start()
        try:
            connected.result(timeout)
        except Exception as error:
            closed.set()
            cause = str(error).rstrip(".") or f"no answer in {timeout:g} s"
            raise ConfigError(
                f"Cannot start Ray: {cause}."
                if self.is_local
                else f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {cause}. Give its "
                "head's HOST:PORT, on a machine that `ray start` has made one of its nodes."
            ) from error
        weakref.finalize(self, _close, closed)
        self._open.add(self)


def _hold(address: str, cpus: int, connected: Future[None], closed: threading.Event) -> None:
    try:
        host, _, port = address.rpartition(":")
        if "://" in address:
            raise ValueError("Ray Client is not supported")
        if host:  # probe the address first, as Ray would retry a dead one for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        with contextlib.ExitStack() as stack:
            options = stack.enter_context(_private(cpus)) if address == "local" else {}
            # Unless the job is a client job, Ray's workers import from the working directory.
            job = JobConfig(_client_job=True)
            ray.init(address, job_config=job, logging_level=logging.ERROR, **options)
        connected.set_result(None)
        closed.wait()
    except Exception as error:
        connected.set_exception(error)


@contextlib.contextmanager
def _private(cpus: int) -> Iterator[dict[str, Any]]:
    """The options of a cluster that listens on loopback, and makes no outside connection.

    Ray has no public switch for the two patches, so pyproject.toml bounds its version.
    """
    env = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then binds to loopback on any system
        "RAY_enable_worker_prestart": "0",  # prestart would run an idle interpreter for each CPU
        "RAY_prestart_worker_first_driver": "0",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    with (
        patch.dict(os.environ, env),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and reporting off, the API server queries cloud metadata services.
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield {"num_cpus": cpus, "include_dashboard": False, "object_store_memory": 80 << 20}


def _close(closed: threading.Event) -> None:
    ray.shutdown()
    closed.set()

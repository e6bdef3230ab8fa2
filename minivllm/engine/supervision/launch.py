"""Starts an engine's cores, and waits for them.

This module imports little, so a server can start the cores first and import the rest meanwhile.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from functools import partial

from minivllm.config import VllmConfig
from minivllm.config.async_engine_args import AsyncConfig, ReplicaConfig
from minivllm.engine.supervision.core_client import (
    POLL_INTERVAL,
    CoreClient,
    CoreConnection,
    wait_readable,
)
from minivllm.protocol.core import EngineInfo
from minivllm.protocol.errors import ConfigError, EngineDeadError

logger = logging.getLogger(__name__)

CoreLauncher = Callable[[AsyncConfig], CoreConnection]


def start_cores(config: VllmConfig) -> Cores:
    """Returns at once. Hand the result to AsyncLLM, or call its `shutdown`."""
    config = AsyncConfig(**vars(config))
    size, place = config.parallel_config.data_parallel_size, config.replica_config
    if place.start_rank:
        raise ConfigError(
            "--data-parallel-start-rank is for --headless. The front end's replicas come first."
        )
    if place.endpoint != ReplicaConfig().endpoint and place.size_local in (None, size):
        logger.warning(
            "Every replica runs here, so --data-parallel-address and --data-parallel-rpc-port have "
            "no effect. To let engines join, lower --data-parallel-size-local."
        )
    return Cores(config)


class Cores:
    """The first core of each replica, and a launcher for later ones. The lists are by rank."""

    def __init__(self, config: AsyncConfig) -> None:
        size = config.parallel_config.data_parallel_size
        self.configs = list(config.replica_config.local_configs(config).values())
        self.is_single = size == len(self.configs) == 1  # a lone local core needs no load balancing
        self.launchers: list[CoreLauncher] = [CoreClient] * len(self.configs)
        self.clients: list[CoreConnection] = []
        with contextlib.ExitStack() as cleanup:
            if remote := range(len(self.configs), size):
                from minivllm.engine.supervision.remote_cores import HeadlessListener

                listener = HeadlessListener(config, remote)
                cleanup.callback(listener.close)
                self.configs += [config] * len(remote)
                self.launchers += (partial(listener.next_core, rank) for rank in remote)
            for launch, own in zip(self.launchers, self.configs, strict=True):
                self.clients.append(launch(own))
                cleanup.callback(self.clients[-1].shutdown)
            self.shutdown = cleanup.pop_all().close

    def wait_until_ready(self, meanwhile: Callable[[], None]) -> list[EngineInfo]:
        """Raises ConfigError if a core cannot start as asked, and EngineDeadError if one dies.

        `meanwhile` is called a few times a second, and may end the wait by raising.
        """
        from minivllm.engine.supervision.watchdog import Watchdog

        pairs = zip(self.clients, self.configs, strict=True)
        loading = dict(enumerate(Watchdog(c.pid, config, POLL_INTERVAL) for c, config in pairs))
        infos: dict[int, EngineInfo] = {}
        while loading:
            clients = [self.clients[rank] for rank in loading]
            fds = [fd for client in clients for fd in (client.message_fd, client.exit_fd)]
            is_due = not wait_readable(*fds)
            meanwhile()
            for rank, watchdog in list(loading.items()):
                try:
                    if info := self.clients[rank].check_ready():
                        infos[rank] = info
                        del loading[rank]
                    elif is_due and (fault := watchdog.check(is_loading=True)):
                        raise EngineDeadError(fault.message)
                except (ConfigError, EngineDeadError) as error:
                    if self.is_single:
                        raise
                    raise type(error)(f"Replica {rank}: {error}") from None
        ordered = [infos[rank] for rank in sorted(infos)]
        if len(set(lengths := [info.max_model_len for info in ordered])) > 1:
            raise ConfigError(
                f"The replicas have memory for contexts of {', '.join(map(str, lengths))} tokens. "
                f"Pass --max-model-len {min(lengths)}."
            )
        if len(names := {info.device_name for info in ordered}) > 1:
            kinds = "; ".join(sorted(names))
            logger.warning(
                "The replicas' devices differ (%s), so their outputs may differ too.", kinds
            )
        return ordered

"""KVTransferConfig: where KV blocks are kept beyond the device's cache, in vLLM's spellings."""

from __future__ import annotations

import contextlib
import logging
import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from minivllm.config.options.api_key import is_loopback
from minivllm.config.options.option import from_environment
from minivllm.config.options.secret import cluster_secret
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
_FOLDER_CONNECTORS = ("SharedStorageConnector", "ExampleConnector")
_LINK, _SEVERAL = "NixlConnector", "MultiConnector"
_DEFAULT_DISK_BYTES = 16 << 30
# vLLM's keys that we take only with the values that describe what we do.
_FIXED: dict[str, tuple[Any, ...]] = {
    "kv_connector": (*_CONNECTORS, *_FOLDER_CONNECTORS, _LINK, _SEVERAL),
    "kv_role": ("kv_both", "kv_producer", "kv_consumer"),
    "kv_load_failure_policy": ("recompute",),
    "kv_buffer_device": ("cpu",),
    "kv_parallel_size": (1,),
    "enable_permute_local_kv": (False,),
}
_FIXED_EXTRA: dict[str, tuple[Any, ...]] = {
    "spec_name": ("CPUOffloadingSpec", "TieringOffloadingSpec"),
    "eviction_policy": ("lru",),
    "offload_prompt_only": (False,),
}
# These tune vLLM's own copies, and change neither an answer nor what is kept where.
_IGNORED_EXTRA = ("block_size", "blocks_per_chunk")
_IGNORED_IN_TIER = ("n_read_threads", "n_write_threads")
_IGNORED_IN_LINK = ("backends", "num_threads")
_LINK_KEYS = ", kv_ip, kv_port, kv_buffer_size"
_LINK_EXTRA = ", kv_lease_duration, kv_transfer_timeout, enforce_handshake_compat"


@dataclass(frozen=True)
class KVLinkConfig:
    """The network between prefill and decode instances. docs/disaggregated-prefill.md has more."""

    sends: bool
    receives: bool
    host: str
    port: int  # of the first worker on a machine, or 0 for free ones
    buffer_bytes: int  # 0 is the default, which depends on the model
    lease_seconds: float
    timeout_seconds: float
    is_strict: bool

    @classmethod
    def take_from(cls, keys: dict[str, Any], extra: dict[str, Any]) -> KVLinkConfig:
        """Removes what it reads. The rest is about offload."""

        def take(place: dict[str, Any], name: str, variable: str, default: float, most: int) -> Any:
            value: Any = place.pop(name, None)
            if value is None:
                if not variable or (value := from_environment(variable)) is None:
                    return default
                name = f"VLLM_{variable}"
            with contextlib.suppress(TypeError, ValueError):
                if 0 < float(value) < most:
                    return float(value)
            _refuse(f"{name} must be a number between 0 and {most:,}, got {value!r}.")

        role = keys.pop("kv_role", "kv_both")
        _check_fixed({"kv_role": role}, _FIXED, "")
        if keys.get("kv_buffer_device") == "cuda":
            logger.warning("Ignoring kv_buffer_device: KV blocks travel through host memory.")
            del keys["kv_buffer_device"]
        strict = extra.pop("enforce_handshake_compat", True)
        if not isinstance(strict, bool):
            _refuse(f"enforce_handshake_compat must be true or false, got {strict!r}.")
        link = cls(
            role != "kv_consumer",
            role != "kv_producer",
            str(keys.pop("kv_ip", "") or from_environment("NIXL_SIDE_CHANNEL_HOST") or "127.0.0.1"),
            int(take(keys, "kv_port", "NIXL_SIDE_CHANNEL_PORT", 0, 2**16)),
            _size(keys.pop("kv_buffer_size", 0), "kv_buffer_size"),
            take(extra, "kv_lease_duration", "NIXL_ABORT_REQUEST_TIMEOUT", 120, 10**6),
            take(extra, "kv_transfer_timeout", "", 10, 10**6),
            strict,
        )
        link.secret()  # so that its lack is reported before the model loads
        return link

    def secret(self) -> bytes:
        return cluster_secret(None if is_loopback(self.host) else f"KV transfer on {self.host}")


@dataclass(frozen=True)
class KVTransferConfig:
    """The keys of `kv_transfer_config`. docs/kv-offload.md says which are refused. Public."""

    kv_connector: str | None = None
    kv_role: str | None = None
    kv_connector_extra_config: dict[str, Any] = field(default_factory=dict)
    engine_id: str | None = None  # a label
    kv_load_failure_policy: str | None = None
    kv_buffer_device: str | None = None
    kv_buffer_size: float | None = None
    kv_rank: int | None = None
    kv_parallel_size: int | None = None
    kv_ip: str | None = None
    kv_port: int | None = None
    kv_connector_module_path: str | None = None
    enable_permute_local_kv: bool | None = None
    link: KVLinkConfig | None = None  # no key: `from_options` fills it, and kv_role is the folder's

    @classmethod
    def from_options(
        cls, given: dict[str, Any] | None, host_gib: float | None
    ) -> KVTransferConfig | None:
        """With exactly the three extra keys that the engine reads. None if nothing is asked for."""
        keys = {name: value for name, value in (given or {}).items() if value not in (None, {})}
        if not keys and not host_gib:
            return None
        extra = keys.pop("kv_connector_extra_config", {})
        if not isinstance(extra, dict):
            _refuse(f"kv_connector_extra_config must be a JSON object, got {extra!r}.")
        label = keys.pop("engine_id", None)
        link = None
        if keys.get("kv_connector") == _LINK:
            link = KVLinkConfig.take_from(keys, extra := _without(extra, _IGNORED_IN_LINK))
        _check_fixed(keys, _FIXED, "engine_id, kv_connector_extra_config" + _LINK_KEYS * bool(link))
        if keys.get("kv_connector") == _SEVERAL:
            return cls._from_both(extra, host_gib)
        extra = _without(extra, _IGNORED_EXTRA)
        host = _size(extra.pop("cpu_bytes_to_use", 0), "cpu_bytes_to_use")
        has_bound = "max_disk_bytes" in extra
        disk = _size(extra.pop("max_disk_bytes", _DEFAULT_DISK_BYTES), "max_disk_bytes")
        folder = _folder(extra.pop("shared_storage_path", None), extra.pop("secondary_tiers", []))
        own = "cpu_bytes_to_use, shared_storage_path, secondary_tiers, max_disk_bytes"
        _check_fixed(extra, _FIXED_EXTRA, own + _LINK_EXTRA * bool(link))
        from_flag = _size((host_gib or 0) * 2**30, "--kv-offloading-size")
        if host and from_flag and host != from_flag:
            _refuse(
                f"cpu_bytes_to_use is {host:,}, and --kv-offloading-size asks for {from_flag:,} "
                "bytes. Give only one."
            )
        host = host or from_flag
        name, role = keys.get("kv_connector", _CONNECTORS[0]), keys.get("kv_role", "kv_both")
        if not folder and (has_bound or role != "kv_both" or name in _FOLDER_CONNECTORS):
            needy = "max_disk_bytes" if has_bound else name if role == "kv_both" else role
            _refuse(f"{needy} needs a folder. Add shared_storage_path to the extra config.")
        if not folder and not host and not link:
            _refuse("blocks have nowhere to go. Add cpu_bytes_to_use or shared_storage_path.")
        extra = {"cpu_bytes_to_use": host, "shared_storage_path": folder, "max_disk_bytes": disk}
        return cls(name, role, extra, None if label is None else str(label), link=link)

    @classmethod
    def _from_both(cls, extra: dict[str, Any], host_gib: float | None) -> KVTransferConfig:
        match extra:
            case {"connectors": [dict(), dict()] as members} if len(extra) == 1:
                members = sorted(members, key=lambda keys: keys.get("kv_connector") == _LINK)
                store, sender = map(cls.from_options, members, (host_gib, None))
                if store and not store.link and sender and sender.link:
                    own = sender.kv_connector_extra_config
                    if not own["cpu_bytes_to_use"] and not own["shared_storage_path"]:
                        return replace(store, link=sender.link)
        _refuse(f'{_SEVERAL} needs "connectors": a plain {_LINK}, and one for offload.')


def _without(keys: dict[Any, Any], ignored: tuple[str, ...]) -> dict[Any, Any]:
    if unused := [name for name in ignored if name in keys]:
        logger.warning("Ignoring %s of --kv-transfer-config: nothing to tune.", ", ".join(unused))
    return {name: value for name, value in keys.items() if name not in ignored}


def _check_fixed(keys: dict[Any, Any], fixed: dict[str, tuple[Any, ...]], others: str) -> None:
    for name, value in keys.items():
        if name not in fixed:
            _refuse(f"{name} is not supported. The keys there are {', '.join([others, *fixed])}.")
        if value not in fixed[name]:
            _refuse(f"{name} must be {' or '.join(map(repr, fixed[name]))}, got {value!r}.")


def _size(value: Any, name: str) -> int:
    if type(value) not in (int, float) or not 0 <= value < 2**63:
        raise ConfigError(f"{name} must be a size: a number from 0 up, with no unit.")
    return math.ceil(value)


def _folder(path: Any, tiers: Any) -> str | None:
    match tiers:
        case [{"type": "fs", "root_dir": root, **others}] if path is None:
            _check_fixed(_without(others, _IGNORED_IN_TIER), {}, "type, root_dir")
            path = root
        case _ if tiers:
            _refuse(
                'secondary_tiers must be [{"type": "fs", "root_dir": FOLDER}], with no '
                f"shared_storage_path beside it, got {tiers!r}."
            )
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or not path or "\0" in str(path):
        _refuse(f"the folder must be a path, got {path!r}.")
    path = os.path.abspath(os.path.expanduser(path))
    for part in (path, *Path(path).parents):
        if os.path.exists(part) and not os.path.isdir(part):
            _refuse(f"{part} is a file. Name a folder.")
    return path


def _refuse(fault: str) -> NoReturn:
    raise ConfigError(f"In --kv-transfer-config, {fault}")

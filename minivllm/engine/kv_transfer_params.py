"""kv_transfer_params: what a router carries from a prefill instance to a decode instance."""

from __future__ import annotations

from typing import Any, NoReturn

from minivllm.config import VllmConfig
from minivllm.protocol.errors import RequestError

KEY = "kv_transfer_params"


def read_kv_transfer_params(given: Any, config: VllmConfig) -> tuple[bool, list[str]]:
    """Whether to offer the prompt's KV blocks, and the addresses of workers to pull them from.

    The workers verify the signatures in the addresses.
    """
    if not given:
        return False, []
    link = config.kv_transfer_config and config.kv_transfer_config.link
    if not link:
        _refuse('needs an engine whose --kv-transfer-config has "kv_connector": "NixlConnector"')
    if not isinstance(given, dict) or not given.keys() & {"do_remote_decode", "do_remote_prefill"}:
        _refuse("must have do_remote_decode or do_remote_prefill")
    offers, pulls = bool(given.get("do_remote_decode")), bool(given.get("do_remote_prefill"))
    if offers and not link.sends:
        _refuse("has do_remote_decode, but this is a kv_consumer. Send it to a kv_producer")
    if pulls and not link.receives:
        _refuse("has do_remote_prefill, but this is a kv_producer. Send it to a kv_consumer")
    source: Any = given.get("remote_workers") if pulls else []
    is_list = isinstance(source, list) and int(pulls) <= len(source) <= 1024
    if not is_list or not all(isinstance(a, str) and a.isascii() and len(a) < 512 for a in source):
        _refuse("must be passed on as a minivllm prefill instance gave it, with remote_workers")
    return offers, list(source)


def write_kv_transfer_params(source: list[str]) -> dict[str, Any]:
    """A prefill instance's kv_transfer_params. The host and port are only for a proxy's log."""
    host, _, port = source[0].rpartition("#")[0].rpartition(":")
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_host": host,
        "remote_port": int(port),
        "remote_workers": list(source),
    }


def for_reply(by_prompt: list[Any]) -> dict[str, Any]:
    """Merge the kv_transfer_params of a request's prompts, which may be on different replicas."""
    first = next(filter(None, by_prompt))
    return first if all(each == first for each in by_prompt) else first | {"by_prompt": by_prompt}


def for_prompt(given: dict[str, Any], number: int) -> Any:
    each = given.get("by_prompt")
    return each[number] if isinstance(each, list) and number < len(each) else given


def _refuse(fault: str) -> NoReturn:
    raise RequestError(f"{KEY} {fault}.", KEY)

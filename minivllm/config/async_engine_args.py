"""AsyncEngineArgs: the options of an engine whose core is a process of its own."""

from __future__ import annotations

from dataclasses import dataclass

from minivllm.config.engine_args import EngineArgs
from minivllm.config.option import option


@dataclass(kw_only=True)
class AsyncEngineArgs(EngineArgs):
    """EngineArgs for AsyncLLM and the server. Public."""

    enable_log_requests: bool = option(False, "Log each request's id and parameters.")

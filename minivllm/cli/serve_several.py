"""The start-up of `minivllm serve` with several models."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import logging
import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from minivllm.cli.model_list import ListedModel, ListedModels
from minivllm.config.memory_plan import plan_models
from minivllm.engine.supervision.core_client import CoreClient
from minivllm.engine.supervision.planner import plan_in_child
from minivllm.ipc.fork_server import ForkServer
from minivllm.protocol.core import Footprint
from minivllm.protocol.errors import ConfigError
from minivllm.server.http.listener import Listener

if TYPE_CHECKING:
    from minivllm.engine.pooled_llm import PooledLLM
    from minivllm.server.http.server import Server

logger = logging.getLogger(__name__)

# What every core imports. The fork server imports it once, for all of them.
_CORE_MODULES = (
    "minivllm.engine.supervision.core_process",
    "minivllm.engine.supervision.planner",
    "minivllm.core.engine_core",
    "minivllm.executor.uniproc",
    "minivllm.worker.planning",
)


def start_server(flags: Sequence[argparse.Namespace], cleanup: contextlib.ExitStack) -> Server:
    """Returns when the first models that fit are loaded. Raises only if no model can serve."""
    # torch's idle threads would spin, on CPUs that another model needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    forks = cleanup.enter_context(contextlib.closing(ForkServer(_CORE_MODULES)))
    listed = ListedModels(flags)
    listener = cleanup.enter_context(contextlib.closing(Listener(listed.args)))

    from minivllm.engine.model_pool import ModelPool
    from minivllm.engine.observability.pool_metrics import pool_registry
    from minivllm.engine.text.tokenizer import torch_hidden_if_safe
    from minivllm.server.admission import Admission
    from minivllm.server.app import Shared, build_app
    from minivllm.server.http.server import Server
    from minivllm.server.preprocessor import Preprocessor
    from minivllm.server.served_models import ServedModels

    plan_one = partial(plan_in_child, fork=forks.fork)
    planned = plan_models(listed.configs, listed.args.max_loaded_models, plan_one)
    errors, engines, models = listed.errors | planned.errors, [], []
    with torch_hidden_if_safe(*listed.configs.values()):
        for name, footprint in planned.footprints.items():
            model = listed.models[name]
            try:
                engines.append(_make_engine(model, footprint, forks, cleanup))
            except ConfigError as error:
                errors[name] = str(error)
            else:
                models.append(Preprocessor(engines[-1], model.args, model.chat_template))
    for name, cause in errors.items():
        logger.error("%s cannot load. %s", name, cause)
    if engines:
        logger.info("%s", planned.plan.describe({each.name: each.footprint for each in engines}))
    pool = ModelPool(engines, planned.plan)
    asyncio.run(pool.preload())
    if not any(engine.has_core for engine in engines):
        raise ConfigError("None of the models can load. The log above has each cause.")
    admission = Admission(listed.args)
    served = ServedModels(models, listed.under_every_name(errors), pool)
    app = build_app(served, admission, Shared.of(engines, listed.args, pool_registry(pool)))
    return Server(app, engines, admission, listener)


def _make_engine(
    model: ListedModel, footprint: Footprint, forks: ForkServer, cleanup: contextlib.ExitStack
) -> PooledLLM:
    from minivllm.engine.pooled_llm import PooledLLM
    from minivllm.lora.modules import as_config_errors

    engine = PooledLLM(model.config, footprint, partial(CoreClient, fork=forks.fork))
    cleanup.callback(engine.shutdown)
    if (length := footprint.info.max_model_len) < model.config.model_config.max_model_len:
        logger.warning(
            "%s: Its share of memory lowers --max-model-len to %d. For more, set that option.",
            *(engine.name, length),
        )
    with as_config_errors():
        for adapter in model.adapters:
            asyncio.run(engine.add_lora(adapter))
    return engine

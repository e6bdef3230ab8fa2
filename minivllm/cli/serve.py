"""`minivllm serve`: the flags, and a start-up in which the slow parts overlap."""

from __future__ import annotations

import argparse
import contextlib
import signal
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from minivllm.cli.model_list import ListedModels, chat_template_of, config_and_adapters
from minivllm.config import AsyncEngineArgs
from minivllm.config.async_engine_args import AsyncConfig
from minivllm.config.logs import configure_logging
from minivllm.config.options.flags import FlagParser, command_parser
from minivllm.config.options.model_flags import parse_each_model
from minivllm.config.options.server_args import ServerArgs
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.lora import LoRARequest

if TYPE_CHECKING:
    from fastapi import FastAPI

    from minivllm.engine.async_llm import AsyncLLM
    from minivllm.engine.supervision.launch import Cores
    from minivllm.server.admission import Admission
    from minivllm.server.http.listener import Listener
    from minivllm.server.http.server import Server

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_Engine = TypeVar("_Engine", bound="AsyncLLM")


def main(argv: list[str], **defaults: Any) -> int:
    parser = make_parser()
    parser.set_defaults(**defaults)
    args, *_ = models = parse_each_model(parser, argv)
    if not args.model:
        parser.error(
            "name a model, before the flags: minivllm serve HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    configure_logging()
    if len(models) > 1:
        return _serve_several(models)
    server_args, engine_args = ServerArgs.from_cli_args(args), AsyncEngineArgs.from_cli_args(args)
    if server_args.headless and engine_args.trace is not None:
        raise ConfigError("The front end traces every replica. Pass --trace there, and not here.")
    if server_args.dry_run:
        return _dry_run(server_args, engine_args)
    with _Interrupter() as interrupter:
        if server_args.headless:
            from minivllm.engine.supervision.headless import run_headless

            run_headless(config_and_adapters(server_args, engine_args)[0])
        else:
            _serve(server_args, engine_args, interrupter)
    return 0


def make_parser() -> FlagParser:
    return command_parser(
        "serve",
        "MODEL [MODEL ...] [flags]",
        {"server": ServerArgs, "engine": AsyncEngineArgs},
        description="Serve one or several models over OpenAI's HTTP API.",
        epilog="_ equals - in a flag. --no-x turns off --x. JSON flags also take "
        "--flag.key value. 1k is 1000 and 1K is 1024.",
    )


def _dry_run(args: ServerArgs, engine_args: AsyncEngineArgs) -> int:
    from minivllm.server.http.listener import check_certificate

    check_certificate(args)
    chat_template_of(args)
    from minivllm.cli.dry_run import dry_run  # imported late, as it loads torch

    return dry_run(*config_and_adapters(args, engine_args))


def _serve(args: ServerArgs, engine_args: AsyncEngineArgs, interrupter: _Interrupter) -> None:
    from minivllm.server.http.listener import Listener

    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(contextlib.closing(Listener(args)))
        startup = ServerStartup(args, *config_and_adapters(args, engine_args), cleanup)
        start = startup.start_server if args.api_server_count == 1 else startup.start_pool
        interrupter.hand_over_to(start(listener))


def _serve_several(models: list[argparse.Namespace]) -> int:
    if models[0].dry_run:
        from minivllm.cli.dry_run import dry_run_several
        from minivllm.server.http.listener import check_certificate

        listed = ListedModels(models)
        check_certificate(listed.args)
        return dry_run_several(listed, listed.args.max_loaded_models)
    with _Interrupter() as interrupter, contextlib.ExitStack() as cleanup:
        from minivllm.cli.serve_several import start_server

        interrupter.hand_over_to(start_server(models, cleanup))
    return 0


@dataclass
class ServerStartup:
    """Starts the engine cores first, so that the heavy imports happen while the weights load."""

    args: ServerArgs
    config: AsyncConfig
    adapters: list[LoRARequest]
    cleanup: contextlib.ExitStack

    def start_server(self, listener: Listener) -> Server:
        app, engine, admission = self.start_app()

        from minivllm.server.http.server import Server

        if self.args.grpc:
            from minivllm.server.grpc.server import GrpcServer

            return GrpcServer(app, [engine], admission, listener)
        return Server(app, [engine], admission, listener)

    def start_pool(self, listener: Listener) -> Server:
        cores = self._start_cores()

        from minivllm.server.multiprocess.coordinator import CoordinatorLLM
        from minivllm.server.multiprocess.pool import ApiServerPool, CoordinatorServer

        chat_template_of(self.args)  # a bad template fails here once, not in each API server
        pool = ApiServerPool(self.args, self.config, self.cleanup)
        return CoordinatorServer(pool, self._wait_for_engine(CoordinatorLLM, cores), listener)

    def start_app(self, *, offline: bool = False) -> tuple[FastAPI, AsyncLLM, Admission]:
        cores = self._start_cores()

        from minivllm.engine.async_llm import AsyncLLM
        from minivllm.server.admission import Admission
        from minivllm.server.app import Shared, build_app
        from minivllm.server.preprocessor import Preprocessor
        from minivllm.server.served_models import ServedModels

        if not offline:
            import minivllm.server.http.server  # noqa: F401

        template = chat_template_of(self.args)
        engine = self._wait_for_engine(AsyncLLM, cores)
        admission = Admission(self.args)
        models = ServedModels([Preprocessor(engine, self.args, template)])
        return build_app(models, admission, Shared.of([engine], self.args)), engine, admission

    def _start_cores(self) -> Cores:
        from minivllm.engine.supervision.launch import start_cores

        cores = start_cores(self.config)
        self.cleanup.callback(cores.shutdown)
        return cores

    def _wait_for_engine(self, kind: type[_Engine], cores: Cores) -> _Engine:
        from minivllm.engine.text.tokenizer import torch_hidden_if_safe

        with torch_hidden_if_safe(self.config):
            engine = kind(self.config, cores)
        self.cleanup.callback(engine.shutdown)
        if self.adapters:
            import asyncio

            from minivllm.lora.modules import as_config_errors

            with as_config_errors():
                for adapter in self.adapters:
                    asyncio.run(engine.add_lora(adapter))
        return engine


class _Interrupter:
    """Ends the start-up at the first Ctrl-C or SIGTERM. Later signals do not interrupt cleanup."""

    def __init__(self) -> None:
        self.fired = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._interrupt)

    def __enter__(self) -> _Interrupter:
        return self

    def __exit__(self, *_: object) -> bool:
        return self.fired  # an interrupted import may raise anything

    def hand_over_to(self, server: Server) -> None:
        """Run the server, which handles the signals from now on."""
        for number in STOP_SIGNALS:
            signal.signal(number, server.handle_exit)
        if not self.fired:  # a library may have swallowed the KeyboardInterrupt
            server.run_until_stopped()

    def _interrupt(self, *_: Any) -> None:
        if not self.fired:
            self.fired = True
            raise KeyboardInterrupt

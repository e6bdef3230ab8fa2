"""`minivllm serve`: the flags, and a start-up in which the slow parts overlap."""

from __future__ import annotations

import contextlib
import signal
from typing import TYPE_CHECKING, Any, TypeVar

from minivllm.config import AsyncEngineArgs
from minivllm.config.options.flags import FlagParser, add_flags
from minivllm.config.options.server_args import ServerArgs
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.lora import LoRARequest

if TYPE_CHECKING:
    from fastapi import FastAPI

    from minivllm.config.async_engine_args import AsyncConfig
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
    args = parser.parse_args(argv)
    parser.take_model(args)
    if not args.model:
        parser.error(
            "name a model, before the flags: minivllm serve HuggingFaceTB/SmolLM2-135M-Instruct"
        )

    from minivllm.config.logs import configure_logging

    configure_logging()
    server_args, engine_args = ServerArgs.from_cli_args(args), AsyncEngineArgs.from_cli_args(args)
    if server_args.headless and engine_args.trace is not None:
        raise ConfigError("The front end traces every replica. Pass --trace there, and not here.")
    if server_args.dry_run:
        return _dry_run(server_args, engine_args)
    interrupter = _Interrupter()
    try:
        if server_args.headless:
            from minivllm.engine.supervision.headless import run_headless

            run_headless(config_and_adapters(server_args, engine_args)[0])
        else:
            _serve(server_args, engine_args, interrupter)
    except BaseException:
        if not interrupter.fired:  # an interrupted import may raise anything
            raise
    return 0


def make_parser() -> FlagParser:
    parser = FlagParser(
        prog="minivllm serve",
        usage="minivllm serve MODEL [flags]",
        description="Serve a model over OpenAI's HTTP API.",
        epilog="_ equals - in a flag. --no-x turns off --x. JSON flags also take "
        "--flag.key value. 1k is 1000 and 1K is 1024.",
    )
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="The same as --model.")
    add_flags(parser, ServerArgs, "server")
    add_flags(parser, AsyncEngineArgs, "engine")
    return parser


def _dry_run(args: ServerArgs, engine_args: AsyncEngineArgs) -> int:
    from minivllm.engine.text.renderer import load_chat_template
    from minivllm.server.http.listener import check_certificate

    check_certificate(args)
    if args.chat_template:
        load_chat_template(args.chat_template)
    from minivllm.cli.dry_run import dry_run  # imports torch

    return dry_run(*config_and_adapters(args, engine_args))


def config_and_adapters(
    args: ServerArgs, engine_args: AsyncEngineArgs, offline: bool = False
) -> tuple[AsyncConfig, list[LoRARequest]]:
    if args.chat_template and engine_args.skip_tokenizer_init:
        raise ConfigError("--chat-template needs a tokenizer. Drop --skip-tokenizer-init.")
    if not args.lora_modules:
        return engine_args.create_engine_config(offline=offline), []
    from minivllm.lora.modules import read_modules

    engine_args.enable_lora = True
    config = engine_args.create_engine_config(offline=offline)
    return config, read_modules(args.lora_modules, config)


def _add_adapters(engine: AsyncLLM, adapters: list[LoRARequest]) -> None:
    import asyncio

    from minivllm.lora.modules import as_config_errors

    with as_config_errors():
        for adapter in adapters:
            asyncio.run(engine.add_lora(adapter))


def _serve(args: ServerArgs, engine_args: AsyncEngineArgs, interrupter: _Interrupter) -> None:
    from minivllm.server.http.listener import Listener

    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(contextlib.closing(Listener(args)))
        start = _start_server if args.api_server_count == 1 else _start_pool
        server = start(args, engine_args, listener, cleanup)
        for number in STOP_SIGNALS:
            signal.signal(number, server.handle_exit)
        if not interrupter.fired:  # a library may have swallowed the interrupt
            server.run_until_stopped()


def _start_server(
    args: ServerArgs,
    engine_args: AsyncEngineArgs,
    listener: Listener,
    cleanup: contextlib.ExitStack,
) -> Server:
    app, engine, admission = start_app(args, *config_and_adapters(args, engine_args), cleanup)

    from minivllm.server.http.server import Server

    if args.grpc:
        from minivllm.server.grpc.server import GrpcServer

        return GrpcServer(app, engine, admission, listener)
    return Server(app, engine, admission, listener)


def _start_pool(
    args: ServerArgs,
    engine_args: AsyncEngineArgs,
    listener: Listener,
    cleanup: contextlib.ExitStack,
) -> Server:
    config, adapters = config_and_adapters(args, engine_args)
    cores = _start_cores(config, cleanup)

    from minivllm.engine.text.renderer import load_chat_template
    from minivllm.server.multiprocess.coordinator import CoordinatorLLM
    from minivllm.server.multiprocess.pool import ApiServerPool, CoordinatorServer

    if args.chat_template:
        load_chat_template(args.chat_template)
    pool = ApiServerPool(args, config, cleanup)
    engine = _wait_for_engine(CoordinatorLLM, config, cores, adapters, cleanup)
    return CoordinatorServer(pool, engine, listener)


def start_app(
    args: ServerArgs,
    config: AsyncConfig,
    adapters: list[LoRARequest],
    cleanup: contextlib.ExitStack,
    *,
    offline: bool = False,
) -> tuple[FastAPI, AsyncLLM, Admission]:
    """Start the core first, so that the heavy imports happen while it loads its weights."""
    cores = _start_cores(config, cleanup)

    from minivllm.engine.async_llm import AsyncLLM
    from minivllm.engine.text.renderer import load_chat_template
    from minivllm.server.admission import Admission
    from minivllm.server.app import build_app

    if not offline:
        import minivllm.server.http.server  # noqa: F401

    template = load_chat_template(args.chat_template) if args.chat_template else None
    engine = _wait_for_engine(AsyncLLM, config, cores, adapters, cleanup)
    admission = Admission(args)
    return build_app(engine, admission, template), engine, admission


def _start_cores(config: AsyncConfig, cleanup: contextlib.ExitStack) -> Cores:
    from minivllm.engine.supervision.launch import start_cores

    cores = start_cores(config)
    cleanup.callback(cores.shutdown)
    return cores


def _wait_for_engine(
    kind: type[_Engine],
    config: AsyncConfig,
    cores: Cores,
    adapters: list[LoRARequest],
    cleanup: contextlib.ExitStack,
) -> _Engine:
    from minivllm.engine.text.tokenizer import torch_hidden_if_safe

    with torch_hidden_if_safe(config):
        engine = kind(config, cores)
    cleanup.callback(engine.shutdown)
    if adapters:
        _add_adapters(engine, adapters)
    return engine


class _Interrupter:
    """Ends the start-up at the first Ctrl-C or SIGTERM. Later signals do not interrupt cleanup."""

    def __init__(self) -> None:
        self.fired = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._interrupt)

    def _interrupt(self, *_: Any) -> None:
        if not self.fired:
            self.fired = True
            raise KeyboardInterrupt

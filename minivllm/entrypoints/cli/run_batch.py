"""`minivllm run-batch`: the flags, and the checks of both files before a model is loaded."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import re
from typing import Any

from minivllm.config import AsyncEngineArgs
from minivllm.config.flags import FlagParser, add_flags
from minivllm.config.option import option, options_of
from minivllm.config.server_args import ServerArgs
from minivllm.engine.logs import configure_logging
from minivllm.entrypoints.batch.requests import RequestFile, digest
from minivllm.entrypoints.batch.results import ResultFile
from minivllm.entrypoints.cli.serve import start_app
from minivllm.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

# The server's flags that concern its sockets, by how their names begin.
_NETWORK = re.compile(
    "host|port|uds|api_|ssl_|root_|allowed_(hosts|origins|methods|headers)|allow_credentials"
    "|max_header|client_|shutdown_|(disable_)?uvicorn|disable_fastapi|dry_run|enable_request_id"
    "|grpc|headless"
)
# Results with other values of these are another job's. Saved ids depend on this list.
_JOB_FLAGS = ["revision", "tokenizer", "dtype", "quantization", "load_format", "hf_overrides"]
_JOB_FLAGS += ["seed", "generation_config", "override_generation_config", "chat_template"]
_JOB_FLAGS += ["lora_modules", "pooler_config", "override_pooler_config", "mm_processor_kwargs"]


@dataclasses.dataclass
class _BatchArgs:
    input_file: str | None = option(None, "The requests, one JSON object a line. - is stdin.", "-i")
    output_file: str | None = option(None, "The results. An unfinished one is resumed.", "-o")


def main(argv: list[str]) -> int:
    parser = _make_parser()
    args = parser.parse_args(argv)
    if args.model_tag and args.model and args.model_tag != args.model:
        parser.error(f"{args.model_tag!r} and --model {args.model!r} both name the model.")
    args.model = args.model_tag or args.model
    if not (args.input_file and args.output_file and args.model):
        parser.error("give all three of -i REQUESTS.jsonl -o RESULTS.jsonl --model MODEL.")
    if any("://" in path for path in (args.input_file, args.output_file)):
        raise ConfigError("minivllm reads and writes no URLs. Give a file, or - for a pipe.")
    configure_logging()
    names = [field.name for field in dataclasses.fields(ServerArgs) if hasattr(args, field.name)]
    server_args = ServerArgs(**{name: getattr(args, name) for name in names})
    server_args.validate()

    with contextlib.ExitStack() as cleanup:
        requests = cleanup.enter_context(contextlib.closing(RequestFile(args.input_file)))
        results = ResultFile(args.output_file, requests, _job(parser, args))
        cleanup.callback(results.close)
        if done := results.num_done:
            logger.info("%s has %d of %d results.", results.path, done, results.num_rows)
        if done < results.num_rows:
            _run(server_args, AsyncEngineArgs.from_cli_args(args), results, cleanup)
        results.finish()
        failed = results.num_failed
        level = logging.WARNING if failed else logging.INFO
        counts = (results.num_rows - failed, failed)
        logger.log(level, "%s is complete. Answers: %d. Errors: %d.", results.path, *counts)
    return 0


def _run(
    args: ServerArgs, options: AsyncEngineArgs, results: ResultFile, cleanup: contextlib.ExitStack
) -> None:
    app, engine, _ = start_app(args, options, cleanup, offline=True)
    if (seed := options.seed) is not None:
        # By its request and not by its turn, so that a row's answer is the same in any run.
        engine.input_processor.seed_for = lambda name: int(digest([seed, name])[:15], 16)

    import uvloop

    from minivllm.entrypoints.batch.runner import run_batch

    try:
        room = sum(info.max_num_seqs for info in engine.infos)
        uvloop.run(run_batch(app, results, 2 * room))  # some always wait
    except KeyboardInterrupt:
        logger.warning("Stopped. Run the same command again to go on.")
        raise


def _job(parser: FlagParser, args: Any) -> dict[str, Any]:
    """Only what was given counts, as defaults may change between releases."""
    folder = os.path.expanduser(args.model)
    given = {name: getattr(args, name) for name in _JOB_FLAGS}
    job = {name: value for name, value in given.items() if value != parser.get_default(name)}
    return job | {"model": os.path.realpath(folder) if os.path.isdir(folder) else args.model}


def _make_parser() -> FlagParser:
    parser = FlagParser(
        prog="minivllm run-batch",
        usage="minivllm run-batch -i REQUESTS.jsonl -o RESULTS.jsonl --model MODEL [flags]",
        description="Answer a file of requests in OpenAI's batch format. After an interruption, "
        "the same command goes on where it stopped.",
    )
    parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="The same as --model.")
    fields = [
        (field.name, kind, dataclasses.field(default=field.default, metadata=field.metadata))
        for field, kind, _ in options_of(ServerArgs)
        if not _NETWORK.match(field.name)
    ]
    add_flags(parser, _BatchArgs, "files")
    add_flags(parser, dataclasses.make_dataclass("RouteArgs", fields), "routes")
    add_flags(parser, AsyncEngineArgs, "engine")
    parser.set_defaults(disable_log_stats=True)  # the lines would break the progress bar
    return parser

"""Options that can contradict each other. The flag parser and EngineArgs both check these rules.

An option is named by its field, and a key inside a JSON option as `field.key`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from minivllm.config.options.option import flag


@dataclass(frozen=True)
class Conflict:
    first: str
    second: str
    clashes: Callable[[Any, Any], object] = operator.ne  # takes the values of the two options


def _always(first: Any, second: Any) -> bool:
    return True


def _asks_for_graphs(_: Any, value: Any) -> bool:
    name = str(getattr(value, "name", value)).upper()
    return not isinstance(value, dict) and name not in ("0", "NONE", "FALSE", "")


def _runner_differs(runner: str, task: str) -> bool:
    return "auto" not in (runner, task) and (runner == "pooling") != (task in POOLING_TASKS)


def _convert_differs(convert: str, task: str) -> bool:
    return "auto" not in (convert, task) and POOLING_TASKS.get(convert) != POOLING_TASKS.get(task)


# The values of --task and --convert that ask for pooling, and the task that each means.
POOLING_TASKS = dict.fromkeys(("embed", "embedding"), "embed")
POOLING_TASKS |= dict.fromkeys(("classify", "score", "reward"), "classify")
# --task is the older form of --runner and --convert, so the three must agree.
TASK_RULES = (
    Conflict("runner", "task", _runner_differs),
    Conflict("runner", "convert", lambda r, c: r == "generate" and c in POOLING_TASKS),
    Conflict("convert", "task", _convert_differs),
)
_GRAPH_KEYS = ("mode", "level", "cudagraph_mode", "use_cudagraph", "full_cuda_graph")
# Keys of --compilation-config that also have a flag of their own.
SHORT_GRAPH_FLAGS = ("cudagraph_capture_sizes", "max_cudagraph_capture_size")

# Pairs of options that decide one setting. The code that merges a pair refuses a contradiction.
# The parser uses this list so that either one on the command line overrides the other in --config.
ALTERNATIVES = (
    Conflict("model_tag", "model"),
    Conflict("rope_theta", "hf_overrides.rope_theta"),
    Conflict("rope_theta", "hf_overrides.rope_parameters.rope_theta"),
    Conflict("rope_scaling", "hf_overrides.rope_scaling"),
    Conflict("pooler_config", "override_pooler_config"),
    *TASK_RULES,
    Conflict("reasoning_parser", "structured_outputs_config.reasoning_parser"),
    Conflict("attention_backend", "attention_config.backend"),
    Conflict("linear_backend", "kernel_config.linear_backend"),
    Conflict("moe_backend", "kernel_config.moe_backend"),
    Conflict("spec_method", "speculative_config.method"),
    Conflict("spec_model", "speculative_config.model"),
    Conflict("spec_tokens", "speculative_config.num_speculative_tokens"),
    *(Conflict(key, f"compilation_config.{key}") for key in SHORT_GRAPH_FLAGS),
    Conflict("kv_offloading_size", "kv_transfer_config.kv_connector_extra_config.cpu_bytes_to_use"),
    Conflict("skip_tokenizer_init", "tokenizer", _always),
    Conflict("skip_tokenizer_init", "tokenizer_revision", _always),
    Conflict("skip_tokenizer_init", "chat_template", _always),
    Conflict("base_url", "host", _always),
    Conflict("base_url", "port", _always),
)

# Pairs in which the first option leaves the second without effect.
OVERRIDES = (
    Conflict("enforce_eager", "optimization_level", _asks_for_graphs),
    Conflict("enforce_eager", "compilation_config", _asks_for_graphs),
    *(Conflict("enforce_eager", f"compilation_config.{k}", _asks_for_graphs) for k in _GRAPH_KEYS),
    Conflict("num_gpu_blocks_override", "kv_cache_memory_bytes", _always),
    Conflict("uds", "host", _always),
    Conflict("uds", "port", _always),
)

ValueOf = Callable[[str], Any]  # an option's value, or None if it is not set


def find(conflicts: tuple[Conflict, ...], value_of: ValueOf) -> Iterator[Conflict]:
    for conflict in conflicts:
        first, second = value_of(conflict.first), value_of(conflict.second)
        # A switch that is turned off contradicts nothing.
        if first and second is not None and conflict.clashes(first, second):
            yield conflict


def without_effect(value_of: ValueOf) -> Iterator[tuple[str, str]]:
    """Each option that is set and can have no effect, with the cause and the remedy."""
    for conflict in find(OVERRIDES, value_of):
        first, second = spell(conflict.first), spell(conflict.second)
        yield conflict.second, f"{first} leaves {second} without effect. Leave one of them out."
    if value_of("cache_dir_size") and value_of("cache_dir") is None:
        remedy = "Add that, or leave it out."
        yield "cache_dir_size", f"--cache-dir-size has no effect without --cache-dir. {remedy}"
    for name in ("allowed_methods", "allowed_headers", "allow_credentials"):
        if value_of(name) and not value_of("allowed_origins"):
            remedy = "Add that, or leave it out."
            yield name, f"{flag(name)} has no effect without --allowed-origins. {remedy}"


def values_in(options: Any, default_of: Callable[[str], Any]) -> ValueOf:
    """A getter for the attributes of `options`. An option at its default counts as not set."""

    def value_of(name: str) -> Any:
        field, *keys = name.split(".")
        value = getattr(options, field, None)
        if value is None or value == default_of(field):
            return None
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    return value_of


def spell(name: str) -> str:
    field, dot, keys = name.partition(".")
    return flag(field) + dot + keys

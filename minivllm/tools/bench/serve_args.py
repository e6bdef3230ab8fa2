"""The flags of `bench serve`, and the values derived from them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from minivllm.config.options.api_key import CLIENT_KEY_HELP, client_key_from_environment
from minivllm.config.options.option import absent, flag, option
from minivllm.protocol.errors import ConfigError
from minivllm.tools.bench.report import METRICS

_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "logprobs", *_PENALTIES)
_UNSET = "Sent with each request. Default: the server's."


@dataclass(kw_only=True)
class ServeArgs:
    backend: str = option(
        "openai", "openai or vllm for text completions, openai-chat for chat.", "--endpoint-type"
    )
    base_url: str | None = option(None, "The server's address, in place of --host and --port.")
    host: str = option("127.0.0.1", "The server's host.")
    port: int = option(8000, "The server's port.", minimum=1)
    endpoint: str | None = option(None, "Default: /v1/completions or /v1/chat/completions.")
    api_key: str | None = option(None, CLIENT_KEY_HELP)
    header: list[str] | None = option(None, "Extra HTTP headers, each as NAME=VALUE.")
    insecure: bool = option(False, "Do not check the server's TLS certificate.")
    ready_check_timeout_sec: float = option(0, "Seconds to wait for the server.", minimum=0)
    request_timeout_sec: float = option(21600, "Seconds until a request counts as failed.")
    model: str | None = option(None, "Default: the first model that the server lists.")
    served_model_name: str | None = option(None, "The name in requests, if it is not --model.")
    tokenizer: str | None = option(None, "A model name or folder. Default: the model's.")
    trust_remote_code: bool = option(False, "Let the tokenizer run code from its repository.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer, and send random token ids.")

    request_rate: float = option(math.inf, "Requests per second; inf sends all at once.")
    burstiness: float = option(1.0, "1 is a Poisson process; less is burstier, inf is even.")
    max_concurrency: int | None = option(None, "The most requests in flight.", minimum=1)
    num_warmups: int = option(0, "Random warm-up requests, which are not timed.", minimum=0)
    seed: int = option(0, "Seeds the prompts and their arrival times.")
    request_id_prefix: str | None = option(None, "Send this and a number as X-Request-Id.")

    ignore_eos: bool | None = option(None, "Generate past EOS. Default: with the random dataset.")
    temperature: float | None = option(None, _UNSET)
    top_p: float | None = option(None, _UNSET)
    top_k: int | None = option(None, _UNSET)
    min_p: float | None = option(None, _UNSET)
    frequency_penalty: float | None = option(None, _UNSET)
    presence_penalty: float | None = option(None, _UNSET)
    repetition_penalty: float | None = option(None, _UNSET)
    logprobs: int | None = option(None, "Ask for this many logprobs per token.", minimum=0)
    extra_body: dict[str, Any] | None = option(None, "Extra fields of each request.")

    percentile_metrics: str = option("ttft,tpot,itl", "What to print: ttft, tpot, itl and e2el.")
    metric_percentiles: str = option("99", "The percentiles to report, such as 50,90,99.")
    goodput: list[str] | None = option(
        None, "Latency SLOs for goodput in milliseconds, such as ttft:500 tpot:50 e2el:9000."
    )
    lora_modules: list[str] | None = option(
        None, "Names of the server's LoRA adapters. Each request takes one of them at random."
    )
    disable_tqdm: bool = option(False, "Show no progress bar.")
    save_result: bool = option(False, "Save the result as JSON. The next five flags imply it.")
    save_detailed: bool = option(False, "Also save each request's times, text and error.")
    append_result: bool = option(False, "Add a line to the file, and do not replace it.")
    result_dir: str | None = option(None, "The result's folder. Default: the current one.")
    result_filename: str | None = option(None, "Default: made of label, load, model and time.")
    metadata: list[str] | None = option(None, "Extra keys of the result, each as KEY=VALUE.")
    label: str | None = option(None, "Names the run in the result. Default: the backend.")

    tokenizer_mode: str = absent("this tokenizer mode", "auto", "hf")
    use_beam_search: bool = absent("beam search in this benchmark", False)
    profile: bool = absent("profiling from a benchmark", False)
    ramp_up_strategy: str | None = absent("a rising request rate")
    ramp_up_start_rps: int | None = absent("a rising request rate")
    ramp_up_end_rps: int | None = absent("a rising request rate")
    plot_timeline: bool = absent("plots of a benchmark", False)
    plot_dataset_stats: bool = absent("plots of a benchmark", False)

    def check(self) -> None:
        """Validate what the flags' types cannot express."""
        if self.backend not in ("openai", "vllm", "openai-chat"):
            raise ConfigError(
                f"minivllm does not support the backend {self.backend!r}. Choose openai or "
                "openai-chat, which suit any OpenAI-compatible server."
            )
        if self.endpoint and self.is_chat != self.endpoint.rstrip("/").endswith("chat/completions"):
            raise ConfigError(
                f"--endpoint {self.endpoint} does not fit --backend {self.backend}. "
                "Use openai-chat for /v1/chat/completions, and openai for /v1/completions."
            )
        if self.is_chat and self.skip_tokenizer_init:
            raise ConfigError("Chat takes text, not token ids. Leave --skip-tokenizer-init out.")
        for name in ("request_rate", "burstiness", "request_timeout_sec"):
            if not getattr(self, name) > 0:
                raise ConfigError(f"{flag(name)} must be above 0, got {getattr(self, name)}.")
        for name, value in (self.extra_body or {}).items():
            if name in _SAMPLING_FIELDS and self.sampling_fields().get(name, value) != value:
                raise ConfigError(f"{flag(name)} and --extra-body.{name} differ. Give only one.")
        for read in (self.printed_metrics, self.percentiles, self.goals, self.metadata_keys):
            read()  # each method validates the flag that it parses

    @property
    def is_chat(self) -> bool:
        return self.backend == "openai-chat"

    def urls(self) -> tuple[str, str]:
        """The URLs of the completion endpoint and of the model list."""
        if self.base_url and (self.host, self.port) != (ServeArgs.host, ServeArgs.port):
            raise ConfigError("--base-url replaces --host and --port. Give one or the other.")
        host = f"[{self.host.strip('[]')}]" if self.host.count(":") > 1 else self.host
        base = (self.base_url or f"{host}:{self.port}").rstrip("/")
        base = base if "://" in base else f"http://{base}"
        try:
            parts = urlsplit(base)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise ConfigError(
                f"{base} is not an address. Give one like --base-url http://127.0.0.1:8000."
            ) from None
        path = self.endpoint or ("/v1/chat/completions" if self.is_chat else "/v1/completions")
        path = "/" + path.strip("/")
        if path.startswith("/v1/"):
            base = base.removesuffix("/v1")  # OpenAI clients' base URLs already end in /v1
        return base + path, base + re.sub("(/chat)?/[^/]*$", "/models", path, count=1)

    def headers(self) -> dict[str, str]:
        key = (self.api_key or client_key_from_environment(self.urls()[0]) or "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        headers |= {k.title(): v for k, v in _pairs("--header", self.header, "=").items()}
        if key and self.api_key and headers["Authorization"] != f"Bearer {key}":
            raise ConfigError("--api-key and --header Authorization differ. Give only one.")
        if not all(text.isprintable() for pair in headers.items() for text in pair):
            raise ConfigError("The API key or a --header holds a control character. Remove it.")
        return headers

    def sampling_fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        if self.is_chat and self.logprobs is not None:
            fields |= {"logprobs": True, "top_logprobs": self.logprobs}
        return {name: value for name, value in fields.items() if value is not None}

    def printed_metrics(self) -> list[str]:
        names = self.percentile_metrics.replace(",", " ").split()
        if not set(names) <= set(METRICS):
            raise ConfigError(
                f"--percentile-metrics takes {','.join(METRICS)}, got {self.percentile_metrics!r}."
            )
        return [name for name in METRICS if name in names]

    def percentiles(self) -> list[float]:
        numbers = [_number(text) for text in self.metric_percentiles.replace(",", " ").split()]
        if not all(0 <= number <= 100 for number in numbers):
            raise ConfigError(
                "--metric-percentiles takes numbers from 0 to 100, such as 50,90,99; "
                f"got {self.metric_percentiles!r}."
            )
        return numbers

    def goals(self) -> dict[str, float]:
        goals = {k: _number(v) for k, v in _pairs("--goodput", self.goodput, ":").items()}
        if not all(name in ("ttft", "tpot", "e2el") and goals[name] >= 0 for name in goals):
            raise ConfigError(
                "--goodput takes ttft, tpot or e2el with milliseconds, such as ttft:500; "
                f"got {' '.join(self.goodput or ())}."
            )
        return goals

    def metadata_keys(self) -> dict[str, str]:
        return _pairs("--metadata", self.metadata, "=")


def _pairs(name: str, items: list[str] | None, separator: str) -> dict[str, str]:
    pairs = {}
    for item in items or ():
        key, found, value = str(item).partition(separator)
        if not found or not key.strip():
            raise ConfigError(f"Write each item of {name} as NAME{separator}VALUE.")
        pairs[key.strip()] = value.strip()
    return pairs


def _number(text: str) -> float:
    """Parse a float. Returns NaN, which fails every range check, for any other text."""
    try:
        return float(text)
    except ValueError:
        return math.nan

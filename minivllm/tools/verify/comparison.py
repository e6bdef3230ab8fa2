"""Runs minivllm and transformers, compares them within the precision's limits, and reports."""

from __future__ import annotations

import dataclasses
import gc
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minivllm.config import EngineArgs, ModelConfig, VllmConfig
from minivllm.entrypoints.llm import LLM
from minivllm.protocol.errors import ConfigError
from minivllm.protocol.outputs import RequestOutput
from minivllm.protocol.sampling_params import SamplingParams
from minivllm.tools.verify.args import VerifyArgs
from minivllm.tools.verify.layers import layer_errors, record_streams
from minivllm.tools.verify.prompts import make_prompts
from minivllm.tools.verify.reference import Reference, choose_dtype


class Limits(NamedTuple):
    """The errors that rounding alone can explain. docs/performance.md has the measured ones."""

    logprob: float  # the limit on the mean absolute difference of logprobs
    layer: float  # the relative error that `layer_errors` returns


LIMITS = {  # error limits by dtype, from the finest precision to the coarsest
    "float32": Limits(0.001, 0.0002),
    "float16": Limits(0.03, 0.005),
    "bfloat16": Limits(0.2, 0.02),
    "int8": Limits(0.35, 0.05),
    "fp8": Limits(0.5, 0.12),
    "int4": Limits(0.9, 0.3),
}
_EAGER = {"enforce_eager": True, "optimization_level": None, "compilation_config": None}


def verify(args: VerifyArgs, engine_args: EngineArgs) -> bool:
    """Print the report. Returns whether the two agree. One model is in memory at a time."""
    _refuse_what_cannot_be_compared(args, engine_args)
    config = engine_args.create_engine_config()
    ours = theirs = config.model_config
    if "generate" not in ours.supported_tasks:
        raise ConfigError("verify compares only models that continue text, not pooling or speech.")
    if args.reference:
        theirs = ModelConfig.from_args(
            EngineArgs(args.reference, download_dir=engine_args.download_dir)
        )
        if (size := theirs.hf_fields.get("vocab_size")) != (
            own := ours.hf_fields.get("vocab_size")
        ):
            raise ConfigError(
                f"--reference {args.reference} has another vocabulary, or other padding: its "
                f"vocab_size is {size}, not {own}. Logprobs depend on all rows, so name the "
                "checkpoint that the model was made from."
            )
    dtype = choose_dtype(theirs)

    options: dict[str, Any] = dataclasses.asdict(engine_args)
    options.update(disable_log_stats=True, max_logprobs=-1)
    llm = LLM(**options)
    info, results = llm.llm_engine.info, _generate(llm, args)
    name, windows = llm.apply_model(_name_and_windows)[0]
    del llm
    gc.collect()
    longest, length = _tokens(results[0])[:-1], info.max_model_len
    options |= _EAGER | {"max_model_len": length}
    precision, notes = _precision(config, theirs, dtype), []
    traces = {"Layers": (_trace(options, longest), precision)}
    # Quantization's wide limits could hide a wrong rotary base, so also compare unquantized.
    unquantized: dict[str, Any] = options | {"kv_cache_dtype": "auto"}
    if not ours.hf_fields.get("quantization_config"):
        unquantized["quantization"] = None
    finer = _precision(EngineArgs(**unquantized).create_engine_config(), theirs, dtype)
    if finer != precision:
        try:
            traces["Unquantized"] = (_trace(unquantized, longest), finer)
        except ConfigError as error:
            notes.append(f"Without quantization the model does not start: {error}")

    reference = Reference(theirs, dtype, length)
    print(f"minivllm:     {ours.model} as {name}, {ours.dtype}, {info.kernels}")
    print(f"transformers: {theirs.model} as {type(reference.model).__name__}, {dtype}")
    print(f"Limits:       those for {precision}\n")
    tokens_agree = _report_tokens(results, reference, LIMITS[precision].logprob * args.tolerance)
    diverged = None
    for title, (streams, level) in traces.items():
        errors = layer_errors(reference, longest, streams)
        diverged = _report_layers(title, errors, LIMITS[level].layer * args.tolerance) or diverged

    notes.append(reference.note)
    if theirs.hf_overrides:
        notes.append("Both sides got the overrides. To exempt one, pass --reference MODEL.")
    if len(longest) <= (window := max(w or 0 for w in windows)) < length:
        notes.append(f"No prompt outgrew the sliding window. Pass --prompt-len {window + 256}.")
    if all(level in ("fp8", "int4") for _, level in traces.values()):
        notes.append("Limits this wide can hide a bug as large as a wrong rotary base.")
    print("", *(f"Note: {note}" for note in notes if note), sep="\n")
    if diverged:
        print(f"MISMATCH: the first to diverge is {diverged}.")
    elif not tokens_agree:
        print(
            "MISMATCH: no layer diverges in an eager prefill. That leaves the last norm, the head, "
            "decode steps, graphs (try --enforce-eager), or rounding that adds up."
        )
    else:
        print("PASS: the two agree.")
    return tokens_agree and not diverged


def _refuse_what_cannot_be_compared(args: VerifyArgs, engine_args: EngineArgs) -> None:
    if engine_args.load_format == "dummy":
        raise ConfigError("verify compares real weights. Leave --load-format dummy out.")
    if engine_args.logprobs_mode != "raw_logprobs":
        raise ConfigError("verify compares raw logprobs. Leave --logprobs-mode out.")
    if args.prompt and engine_args.skip_tokenizer_init:
        raise ConfigError("--prompt needs a tokenizer. Drop --skip-tokenizer-init.")


def _name_and_windows(model: Any) -> tuple[str, tuple[int | None, ...]]:
    return type(model).__name__, model.shape.windows


def _generate(llm: LLM, args: VerifyArgs) -> list[RequestOutput]:
    model = llm.model_config
    length = min(args.prompt_len, model.max_model_len - args.max_tokens)
    if length < 2:
        raise ConfigError(
            f"--max-tokens {args.max_tokens} leaves no room for a prompt in a context of "
            f"{model.max_model_len:,} tokens. Lower it."
        )
    tokenizer = None if model.skip_tokenizer_init else llm.get_tokenizer()
    prompts = make_prompts(tokenizer, model.get_vocab_size(), args.prompt, length)
    # The likeliest token is asked for, since padding or a suppressed id is never the sampled one.
    params = SamplingParams(
        temperature=0, max_tokens=args.max_tokens, ignore_eos=True, logprobs=1, prompt_logprobs=1
    )
    return llm.generate(prompts, params, use_tqdm=False)


def _trace(options: dict[str, Any], token_ids: list[int]) -> dict[str, Tensor]:
    streams = record_streams(LLM(**options), token_ids)
    gc.collect()
    return streams


def _precision(config: VllmConfig, reference: ModelConfig, reference_dtype: str) -> str:
    """The lowest precision that the two sides do not share, which selects the limits."""
    model = config.model_config
    used = [model.dtype, reference_dtype, model.quantization]
    if config.cache_config.cache_dtype != "auto":
        used.append(config.cache_config.cache_dtype.partition("_")[0])
    if stored := model.hf_fields.get("quantization_config"):
        # If both sides load the same quantized weights, only activation quantization differs.
        used.append("int8" if reference.hf_fields.get("quantization_config") == stored else "int4")
    return max((name for name in used if name in LIMITS), key=list(LIMITS).index)


def _tokens(result: RequestOutput) -> list[int]:
    return [*(result.prompt_token_ids or ()), *result.outputs[0].token_ids]


def _report_tokens(results: list[RequestOutput], reference: Reference, limit: float) -> bool:
    parts: dict[str, list[Tensor]] = {"Prompt": [], "Generated": []}
    for result in results:
        if result.outputs[0].finish_reason == "error":
            print(f"Generated:    a request failed: {result.outputs[0].stop_reason}")
            return False
        tokens = _tokens(result)
        entries: list[Any] = [*(result.prompt_logprobs or ())][1:]
        count = len(entries)
        entries += result.outputs[0].logprobs or ()
        ours = torch.tensor(
            [e[token].logprob for e, token in zip(entries, tokens[1:], strict=True)]
        )
        best = [max(entry.items(), key=lambda item: item[1].logprob)[0] for entry in entries]
        logits, rows = reference.logits(tokens[:-1]), torch.arange(len(entries))
        difference = (logits[rows, tokens[1:]] - logits.logsumexp(-1) - ours).abs()
        loss = logits.amax(-1) - logits[rows, best]  # the reference's logit gap to our argmax
        table = torch.stack([difference, loss])
        parts["Prompt"].append(table[:, :count])
        parts["Generated"].append(table[:, count:])
    agree = True
    for name, tables in parts.items():
        difference, loss = torch.cat(tables, dim=1)
        is_near = bool(difference.mean() <= limit and loss.mean() <= limit)
        agree &= is_near
        print(
            f"{name + ':':14}the likeliest token agrees at {(loss == 0).sum()} of {len(loss)} "
            f"positions; logprobs differ by {difference.mean():.2g} on average "
            f"(limit {limit:.2g}), {difference.max():.2g} at most"
            f"{'' if is_near else '  <- too far'}"
        )
    return agree


def _report_layers(title: str, errors: dict[str, float], limit: float) -> str | None:
    """Print a summary of the layer errors. Returns the first layer that diverges, if any."""
    if not errors:
        print(f"{title + ':':14}not compared, as the models have no list of layers in common")
        return None
    over = [name for name, error in errors.items() if not error <= limit]
    shown = over[0] if over else max(errors, key=errors.__getitem__)
    print(
        f"{title + ':':14}{len(errors) - len(over)} of {len(errors)} agree, with the embedding; "
        f"{'the first that does not' if over else 'the furthest'}, {shown}, is off by "
        f"{errors[shown]:.2g} of its size (limit {limit:.2g})"
    )
    return shown if over else None

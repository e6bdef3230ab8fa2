"""Count the prompt tokens that agents' chats reuse on a hybrid model, and on an attention model.

Both are tiny and have random weights, since only the cache matters. As in Qwen3.5-35B-A3B, the
hybrid's state is as large as 3,000 tokens of its KV, and the attention model has four times its KV.
The template keeps an agent's reasoning between tool calls, and drops it at the next user message.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.compare import positive
from benchmarks.report import markdown
from benchmarks.servers import TOKENIZER
from benchmarks.worker import exit_status
from minivllm import LLM, SamplingParams

TEMPLATE = """\
{%- set found = namespace(last_user=0) %}
{%- for m in messages %}{% if m.role == "user" %}{% set found.last_user = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}<|im_start|>{{ m.role + "\n" }}
{%- if m.role == "assistant" and loop.index0 > found.last_user %}
{{- "<think>" + m.reasoning_content }}
{%- endif %}{{ m.content }}<|im_end|>{{ "\n" }}
{%- endfor %}<|im_start|>assistant{{ "\n" }}<think>"""
_TEXT = "the of and to in is that it was for on are as with they at be this have from or one by"
WORDS = [f" {word}" for word in _TEXT.split()]  # each is one token, so a reply tokenizes the same
_SIZES = {"vocab_size": 49152, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4}
_SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "eos_token_id": 2}
_SIZES |= {"max_position_embeddings": 16384}
MODELS: dict[str, dict[str, Any]] = {
    "attention": {"model_type": "qwen3"},
    "hybrid": {
        "model_type": "qwen3_5_text",
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    },
}
Chat = list[dict[str, Any]]


def text(rng: random.Random, least: int, most: int) -> str:
    return "".join(rng.choices(WORDS, k=rng.randrange(least, most)))


def agent(seed: int, system: str, turns: int) -> Iterator[tuple[Chat, int]]:
    """Yields the chat so far and the length of the next reply, which the caller appends."""
    rng, chat = random.Random(seed), [{"role": "system", "content": system}]
    for _ in range(turns):
        chat.append({"role": "user", "content": text(rng, 20, 120)})
        for _ in range(rng.randrange(4)):
            yield chat, rng.randrange(40, 300)
            chat.append({"role": "tool", "content": text(rng, 30, 600)})
        yield chat, rng.randrange(80, 400)


def count_tokens(llm: LLM, args: argparse.Namespace) -> tuple[int, int]:
    """All prompt tokens, and the cached ones. `--at-once` chats take turns at a time."""
    allowed = [llm.get_tokenizer().encode(word)[0] for word in WORDS]
    system = text(random.Random(0), args.system_tokens, args.system_tokens + 1)
    waiting = [agent(seed, system, args.turns) for seed in range(args.chats)]
    total = cached = 0
    while waiting:
        asked = {each: step for each in waiting[: args.at_once] if (step := next(each, None))}
        waiting = [*asked, *waiting[args.at_once :]]
        chats: Any = [chat for chat, _ in asked.values()]
        params = [
            SamplingParams(max_tokens=n, allowed_token_ids=allowed) for _, n in asked.values()
        ]
        results = llm.chat(chats, params, chat_template=TEMPLATE, use_tqdm=False) if chats else []
        for chat, result in zip(chats, results, strict=True):
            words = [f" {word}" for word in result.outputs[0].text.split()]
            parts = {"reasoning_content": "".join(words[:-30]), "content": "".join(words[-30:])}
            chat.append({"role": "assistant"} | parts)
            total += len(result.prompt_token_ids or ())
            cached += result.num_cached_tokens or 0
    return total, cached


def report(args: argparse.Namespace) -> None:
    rows = [["Cache, MiB", "Prompt tokens", "Reused by attention", "By the hybrid", "Ratio"]]
    for mib in args.cache_mib:
        counts = []
        for fields in MODELS.values():
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "config.json").write_text(json.dumps(_SIZES | fields))
                options: Any = {"tokenizer": TOKENIZER, "load_format": "dummy", "dtype": "bfloat16"}
                options |= {"kv_cache_memory_bytes": mib << 20, "max_num_seqs": args.at_once}
                counts.append(count_tokens(LLM(folder, **options), args))
        (total, attention), (_, hybrid) = counts
        rows.append(
            [*(f"{n:,}" for n in (mib, total, attention, hybrid)), f"{hybrid / attention:.1%}"]
        )
    print(f"{args.chats} chats of {args.turns} turns, {args.at_once} at once.\n\n{markdown(rows)}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agent_chats", description=__doc__)
    add = parser.add_argument
    add("--chats", type=positive, default=8, help="default: %(default)s")
    add("--at-once", type=positive, default=4, help="default: %(default)s")
    add("--turns", type=positive, default=5, help="user messages of a chat; default: %(default)s")
    add("--system-tokens", type=positive, default=1000, help="default: %(default)s")
    add("--cache-mib", type=positive, nargs="+", default=[256, 12], help="default: %(default)s")
    return exit_status(lambda: report(parser.parse_args(argv)))


if __name__ == "__main__":
    sys.exit(main())

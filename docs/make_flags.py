"""Writes docs/flags.md from the option fields. Run it after changing an option."""

from collections import defaultdict
from pathlib import Path

from minivllm.config import AsyncEngineArgs
from minivllm.config.options.flags import describe_option, placeholder
from minivllm.config.options.option import alternatives, flag, options_of
from minivllm.config.options.server_args import ServerArgs

INTRODUCTION = """\
# Flags

<!-- Written by `python docs/make_flags.py`. Edit the option fields, not this page. -->

These are the flags of `minivllm serve`. The engine's are also keywords of `LLM`, with `_` for `-`.

| Rule | Example |
|---|---|
| `_` equals `-` | `--max_model_len 4096` |
| `--no-x` turns a switch off, and enable pairs with disable | `--disable-prefix-caching` |
| 1k is 1000 and 1K is 1024; likewise m, g and t | `--kv-cache-memory-bytes 2G` |
| A list takes several values, so name the model before it | `--api-key one two` |
| A JSON flag has a dotted form, and `.key+` appends to a list | `--hf-overrides.rope_theta 1e6` |
| `--config` reads flags from YAML, and the command line beats it | `--config examples/serve.yaml` |

A YAML key is a flag's name in either spelling, `model` included. A switch takes true or false, a
list takes a list, and a JSON flag takes a mapping. The file may be UTF-8 or UTF-16. An unknown or
repeated key, or a wrong value, is refused with its line.

Flags that contradict each other are refused: two values for one key of a JSON flag, two spellings
of one setting that differ, or a flag that another leaves without effect, such as `--port` with
`--uds`, or `--max-loras` without `--enable-lora`. The command line beats the file in any spelling,
and a key of the file that has no effect gets a warning. A plain flag that is repeated takes its
last value, so that a command can override its wrapper's.
"""


def render() -> str:
    lines = [INTRODUCTION]
    absent, ignored, operational = defaultdict(list), [], []
    for title, cls in (("Server", ServerArgs), ("Engine", AsyncEngineArgs)):
        lines += [f"## {title}\n", "| Flag | Meaning |", "|---|---|"]
        for field, kind, spec in options_of(cls):
            names = ", ".join((flag(field.name), *spec.aliases))
            if spec.status == "absent":
                allowed = [str(v) for v in spec.neutral if v not in (None, "") and v is not False]
                note = f" (but {' or '.join(allowed)} is accepted)" if allowed else ""
                absent[spec.help].append(f"`{names}`{note}")
            elif spec.status == "ignored":
                ignored.append(f"`{names}`")
            else:
                value = "" if bool in alternatives(kind) else " " + placeholder(kind)
                lines.append(f"| `{names}{value}` | {describe_option(field, kind)} |")
                if not spec.changes_answers:
                    operational.append(f"`{flag(field.name)}`")
        lines.append("")
    lines += [
        "## Flags that change no answer\n",
        "An interrupted [batch](batch.md#resuming) may resume with other values of these.\n",
        ", ".join(operational) + "\n",
    ]
    lines += ["## Refused\n", "These flags of vLLM ask for features that minivllm lacks.\n"]
    lines += ["| Feature | Flags |", "|---|---|"]
    lines += [f"| {feature} | {', '.join(flags)} |" for feature, flags in absent.items()]
    lines += ["\n## Ignored\n", "These cannot change an answer here, and only get a warning.\n"]
    return "\n".join([*lines, ", ".join(ignored) + "\n"])


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(render())

"""llama.cpp's converter, quantizer and logprobs, from the build that the benchmarks use."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks.compare import PEERS_DIR
from benchmarks.peers import Peers
from benchmarks.worker import NO_USAGE_REPORTS
from minivllm.config.checkpoint.source import ModelSource
from tests import ROOT
from tests.checkpoints import SMOLLM

# The converter knows a tokenizer by a hash of its output, and expects a family's own kind.
_WITH_ANY_TOKENIZER = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.base import TextModel
write = TextModel.write
def with_gpt2_vocabulary(self):
    self.get_vocab_base_pre, self.set_vocab = lambda _: "gpt-2", self._set_vocab_gpt2
    write(self)
TextModel.write = with_gpt2_vocabulary
def refuse(*_):  # its transformers knows no "-" layer, so the converter must read config.json
    raise ValueError
from transformers import NemotronHConfig
NemotronHConfig._pattern_to_list = refuse
runpy.run_path(sys.argv.pop(1) + "/convert_hf_to_gguf.py", run_name="__main__")
"""
_SCORE = """
import json, sys
from benchmarks.llama_cpp_engine import LlamaCpp
tokens = json.loads(sys.argv[2])
scores = LlamaCpp(sys.argv[1], avx2=False, repacks=True, int8_cache=False).score(tokens)
print(json.dumps([score[token] for score, token in zip(scores, tokens[1:])]))
"""
_EMBED = """
import json, sys
from llama_cpp import Llama
model = Llama(sys.argv[1], embedding=True, verbose=False)
print(json.dumps([model.embed(text, normalize=True) for text in json.loads(sys.argv[2])]))
"""
_TOKENIZE = """
import json, sys
from llama_cpp import Llama
model, texts = Llama(sys.argv[1], vocab_only=True, verbose=False), json.loads(sys.argv[2])
print(json.dumps([model.tokenize(text.encode(), add_bos=False, special=True) for text in texts]))
"""


@functools.cache
def _installed():
    folder = ModelSource(SMOLLM).fetch("model.safetensors").parent
    peers = Peers(PEERS_DIR.expanduser(), folder)
    return peers, peers.llama_cpp("bf16", avx2=False)


def smollm():
    """SmolLM2-135M in BF16, from the converter as it is."""
    return _installed()[1].model


def source_folder():
    return _installed()[0].source / "vendor/llama.cpp"


def convert(folder, target, *flags, outtype="f16", any_tokenizer=True):
    script = [source_folder() / "convert_hf_to_gguf.py"]
    script = ["-c", _WITH_ANY_TOKENIZER, source_folder()] if any_tokenizer else script
    names = safe_open(Path(folder, "model.safetensors"), "np").keys()
    if "qwen" in Path(folder, "config.json").read_text() and "--mmproj" not in flags:
        is_hybrid, has_head = (any(part in name for name in names) for part in ("A_log", "mtp."))
        flags += ("--no-mtp",) * (is_hybrid and not has_head)  # or the converter insists on a head
    _run(*script, folder, "--outtype", outtype, "--outfile", target, *flags)
    return str(target)


def convert_vocabulary(folder, target):
    """In this environment, since the peers' lacks protobuf, which XLM-RoBERTa's needs."""
    script = source_folder() / "convert_hf_to_gguf.py"
    _run(script, folder, "--vocab-only", "--outfile", target, python=sys.executable)
    return str(target)


def quantize(source, target, kind):
    _run("-m", "benchmarks.llama_cpp_engine", source, target, kind)
    return str(target)


def logprobs(file, tokens):
    return torch.tensor(json.loads(_run("-c", _SCORE, file, json.dumps(tokens)).splitlines()[-1]))


def embeddings(file, texts):
    return torch.tensor(json.loads(_run("-c", _EMBED, file, json.dumps(texts)).splitlines()[-1]))


def token_ids(file, texts):
    return json.loads(_run("-c", _TOKENIZE, file, json.dumps(texts)).splitlines()[-1])


def _run(*words, python=None):
    peers, launch = _installed()
    done = subprocess.run(
        [python or peers.python, *map(str, words)],
        cwd=ROOT,
        env=os.environ | NO_USAGE_REPORTS | launch.environment,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout

"""Remakes fixtures, for CI, which has no llama.cpp: python -m tests.loading.gguf.make_fixtures NAME

Each is a case as llama.cpp's converter writes it, and transformers' logprobs on its source.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.generation import their_logprobs
from tests.loading.gguf import cases, llama_cpp
from tests.loading.gguf.files import FIXTURES, TOKENS, fixture

if __name__ == "__main__":
    for name in sys.argv[1:] or cases.all_cases():
        with tempfile.TemporaryDirectory() as parent:
            folder = cases.save(name, Path(parent, name), cases.NARROW)
            llama_cpp.convert(folder, fixture(name))
            logprobs = their_logprobs(folder, TOKENS, attn_implementation="eager").tolist()
        (FIXTURES / f"{name}.json").write_text(json.dumps([round(x, 5) for x in logprobs]) + "\n")

"""`python -m minivllm.entrypoints.openai.api_server`: vLLM's older name for `minivllm serve`."""

import sys

from minivllm.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["serve", *sys.argv[1:]]))

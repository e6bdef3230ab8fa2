"""`python -m minivllm.entrypoints.grpc_server`: vLLM's other name for `minivllm serve --grpc`."""

import sys

from minivllm.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["serve", *sys.argv[1:]], grpc=True, port=50051))

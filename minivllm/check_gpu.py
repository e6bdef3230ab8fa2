"""`python -m minivllm.check_gpu`, the same as `minivllm check-gpu`."""

import sys

from minivllm.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["check-gpu", *sys.argv[1:]]))

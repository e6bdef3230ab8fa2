"""`python -m minivllm.check_gpu`, the same as `minivllm check-gpu`."""

import sys

from minivllm.check_gpu.cli import main
from minivllm.protocol.errors import ConfigError

try:
    sys.exit(main(sys.argv[1:]))
except ConfigError as error:
    sys.exit(f"minivllm: error: {error}")

"""The `minivllm` command."""

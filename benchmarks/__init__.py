"""Measurements of minivllm against its peers and its machine. docs/bench.md explains them."""

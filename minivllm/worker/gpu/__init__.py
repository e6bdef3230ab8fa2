"""The model runner for GPUs, with CUDA graphs."""

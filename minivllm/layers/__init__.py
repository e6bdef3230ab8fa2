"""The layers that models are built from. Each holds its weights and calls the kernels."""

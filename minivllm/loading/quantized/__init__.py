"""Quantized checkpoints: a reader for each format. See docs/quantization.md."""

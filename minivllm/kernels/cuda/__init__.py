"""Decode attention in CUDA C++ (csrc/cuda), compiled when the model loads."""

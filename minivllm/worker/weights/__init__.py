"""Weights after the first load: sleep, updates, and offload to host memory."""

"""Holds only vLLM's import paths."""

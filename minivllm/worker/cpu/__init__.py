"""The model runner for CPUs."""

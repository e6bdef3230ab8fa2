"""The kernel interface (reference.py) and its backends."""

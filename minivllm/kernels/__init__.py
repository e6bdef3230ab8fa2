"""The kernel interface (reference.py) and its back ends."""

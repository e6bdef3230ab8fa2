"""A file for each model family, and the table of them in families.py. Imports no torch itself."""

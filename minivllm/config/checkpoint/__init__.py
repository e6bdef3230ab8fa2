"""Reads a checkpoint's config files, from a folder or the Hugging Face hub."""

"""GGUF files. See docs/gguf.md."""

"""The transformers backend: its model classes, on minivllm's paged attention and matmuls."""

"""The transformers back end: its model classes, on minivllm's paged attention and matmuls."""

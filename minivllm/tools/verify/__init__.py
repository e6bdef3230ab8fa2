"""`minivllm verify`: runs a checkpoint here and in transformers, and compares the two."""

"""`minivllm verify`: runs a checkpoint in minivllm and in transformers, and compares them."""

"""`minivllm check-gpu`: checks and measures a GPU, offline and on random weights."""

"""Runs a file of requests in OpenAI's batch format. Private; `minivllm run-batch` is its face."""

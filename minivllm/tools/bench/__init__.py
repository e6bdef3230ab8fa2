"""`minivllm bench`: benchmarks of the engine, and of any OpenAI-compatible server."""

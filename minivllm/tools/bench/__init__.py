"""`minivllm bench`: a user of the engine, and of any OpenAI-compatible server."""

"""The ways in: the LLM class, the command line and the HTTP server."""

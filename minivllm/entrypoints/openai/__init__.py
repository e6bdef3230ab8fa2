"""The HTTP server: OpenAI's APIs, a file for each, and what they share."""

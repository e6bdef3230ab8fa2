"""OpenAI's APIs, a file for each route."""

"""`--api-server-count`: several API servers around one engine.

The main process, the hub, runs the AsyncLLM and holds all that must be the same for every client.
Its children parse, tokenize and write replies. Read pool.py, hub.py, then remote.py.
"""

"""`--api-server-count`: several API servers around one engine.

The main process is the coordinator. It runs the AsyncLLM, and holds all state that clients share.
Its children, the API servers, parse requests, tokenize, detokenize and write replies.
Read pool.py, then coordinator.py, then remote.py.
"""

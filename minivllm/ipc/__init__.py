"""What the core, workers, API servers and grammar trials share as child processes.

`children` starts one and `lifeline` ends it with its parent. `liveness` detects a frozen one, and
`restarts` bounds how often it is replaced. These need only the standard library. `channel` carries
messages over ZMQ, and `rpc` and `pending` make calls of them.
"""

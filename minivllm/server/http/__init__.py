"""HTTP transport: the listening socket, connections, middleware, and request and reply bodies."""

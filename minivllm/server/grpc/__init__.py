"""`minivllm serve --grpc`: the VllmEngine service, for routers that speak in token ids."""

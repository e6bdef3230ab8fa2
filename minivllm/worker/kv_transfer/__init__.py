"""KV blocks outside the device: in host memory, on disk, or on a prefill instance."""

"""The Triton kernels, one file per operation. `backend.TritonKernels` is the entry point."""

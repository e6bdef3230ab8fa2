"""The Triton kernels, a file for each job. `backend.TritonKernels` is the way in."""

"""Matrix multiplication with weights, in Triton or through cuBLAS."""

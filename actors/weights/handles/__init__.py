"""Takes a trainer's tensors by their handles, from GPU memory (CUDA IPC) or shared memory on its node."""

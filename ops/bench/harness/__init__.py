"""What the benchmarks share: server processes, workloads, clients and a device that costs nothing."""

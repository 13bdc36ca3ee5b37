"""What people run: the command line, the offline library and the benchmark."""

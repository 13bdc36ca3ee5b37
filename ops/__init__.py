"""The tools that people run: the command line, the offline library, and the benchmarks and evaluations."""

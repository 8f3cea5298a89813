"""The benchmarks: instruments, peers, and the suites that `scripts/benchmark.py` runs."""

"""Real servers and real processes, for the tests, the chaos run and the benchmarks."""

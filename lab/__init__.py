"""Real servers and workers as local processes, for the demo, the tests and the benchmarks. Not in the wheel."""

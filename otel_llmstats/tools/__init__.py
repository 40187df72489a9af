"""Work that is not part of serving: the demo, benchmarks and reports."""

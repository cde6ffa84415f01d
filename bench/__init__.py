"""Benchmarks beside rivals. docs/performance.md says how to run and read them."""

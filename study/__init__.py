"""The comparison of the algorithms in docs/results.md."""

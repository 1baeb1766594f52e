"""nnlib's benchmarks. Run them from the root of a checkout; docs/performance.md has the commands."""

"""A synthetic load on the real runtime, for `subagents bench` and the repository's benchmarks."""

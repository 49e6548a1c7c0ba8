"""Benchmarks and the crash harness. The README in this folder says how to run them."""

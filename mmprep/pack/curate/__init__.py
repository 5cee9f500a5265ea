"""Choosing samples by what `encode` measured: filters, duplicates, and leaks of benchmarks."""

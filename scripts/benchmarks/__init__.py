"""The benchmarks behind docs/performance.md. Each measurement runs in a process of its own."""

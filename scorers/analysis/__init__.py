"""What lies behind a pass rate: cost, effort, the programs used, and other benchmarks."""

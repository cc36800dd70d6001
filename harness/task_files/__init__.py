"""`harness check`: a task and its solution, as files in KernelBench's format."""

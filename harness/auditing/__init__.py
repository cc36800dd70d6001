"""`harness.audit`: every call of a real training step, judged on its own inputs."""

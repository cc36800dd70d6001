"""Stand-alone helpers that import nothing else from the harness."""

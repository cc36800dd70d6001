"""Plain data: ops, cases, calls and results."""

"""Rounding errors, imitated in a float64 run of the reference (Monte Carlo arithmetic)."""

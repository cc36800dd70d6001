"""Bounds, comparison, kinks and finite differences, in NumPy alone."""

"""Derivatives that no reference gives: by finite differences, with an estimate of their error."""

"""Saving, replaying, shrinking and diagnosing failures."""

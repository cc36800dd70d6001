"""Other processes, and the global state of this one."""

"""A torch function or module as a flat function, a backend and an oracle."""

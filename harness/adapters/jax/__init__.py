"""A JAX function as a flat function, a backend and an oracle."""

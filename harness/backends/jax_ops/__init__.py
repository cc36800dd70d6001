"""JAX's implementation of the catalogue's ops. Each module here lists its bindings in OPS.

A binding turns PyTorch's arguments and conventions into JAX's, and calls JAX's own function wherever there is
one. It never makes up for a wrong result: those go in known/jax.toml.
"""

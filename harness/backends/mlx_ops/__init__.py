"""MLX's implementation of the catalogue's ops. Each module here lists its bindings in OPS.

A binding turns PyTorch's arguments into MLX's, and calls MLX's own function wherever there is one. It never
makes up for a wrong result: those go in known/mlx.toml.
"""

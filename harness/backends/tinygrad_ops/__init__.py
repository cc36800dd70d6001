"""tinygrad's implementation of the catalogue's ops. Each module here lists its bindings in OPS.

A binding turns PyTorch's arguments into those of a method of `Tensor` or a layer of `tinygrad.nn`. An op that
tinygrad lacks is not bound. A binding never makes up for a wrong result: those go in known/tinygrad.toml.
"""

"""The parts of bindings that are the same in every framework with a NumPy-like namespace.

A function here takes what it needs of the framework first: `xp` is the namespace, and `own` is the
framework's op of the same name. Its table supplies them, as in `"roll": partial(roll, jnp)`.

`replay --script` copies a binding, and all that it uses, into one file. So import these by name, and give
nothing in a framework's module the same name.
"""

"""Paddle's implementation of each catalogue op that it has, for both graph modes.

Each module lists its bindings in OPS. A binding adapts names, argument order and documented conventions,
and raises NotImplementedError for an option that Paddle lacks. It never repairs a wrong result.
"""

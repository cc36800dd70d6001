"""Derivatives that no reference gives: by finite differences, with an estimate of their error.

`slopes` differences any function along a line. `readings` sets one such difference beside the gradient,
`pooling` beside many gradients at once, `confirmation` makes a verdict of several readings, and `locating`
finds the wrong elements. `directional` differences the reference's outputs and gradients, for forward mode
and second order.
"""

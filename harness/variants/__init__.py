"""Other inputs made from an example, for variants and for shrinking."""

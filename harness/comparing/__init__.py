"""`harness.compare`: whether two training runs are the same training, and where they part.

The candidate runs first and undisturbed, and each of its steps is written to disk. The reference then follows
it: at each step it is given the candidate's parameters and gradients, once its own have been judged.
"""

"""One module for each check, named after it.

A check of the example has `run(comparison)`, which gives an Outcome. Any other has `VARIANTS`, which the
engine runs, and perhaps `inapplicable(task)`, which gives its Outcome for a task that it cannot be run on.
"""

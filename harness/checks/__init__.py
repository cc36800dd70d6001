"""One file per check, named after it.

A check has `run(comparison)`, which gives an Outcome. One that derives variants lists their names in
`VARIANTS`, and has `recheck(task, sample)` to run a single one.
"""

"""One file per check, named after it, beside the parts that they share.

A check has `run(trial)`, which gives an Outcome. One that makes up variants lists their names in `VARIANTS`,
and has `recheck(task, probe)` to ask about a single one.
"""

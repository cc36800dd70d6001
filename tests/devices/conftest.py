# A device can only be registered early in a process, so test_stand_in.py runs these in another.
collect_ignore = ["on_device"]

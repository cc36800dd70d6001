# A device can only be registered early in a process, so `make stand-in` runs these in one of their own.
collect_ignore = ["on_device"]

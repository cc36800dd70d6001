"""The subcommands of `harness`, one to a module."""

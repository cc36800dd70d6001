"""From what a user hands to `harness.check`, to a Task."""

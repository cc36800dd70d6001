"""From a user's function and example to a Task."""

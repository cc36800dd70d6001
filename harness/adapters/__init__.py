"""From a user's function and example to a Task, and from its Result to what the user is told."""

"""What is right about a call: a catalogue op, a torch callable, or the function itself."""

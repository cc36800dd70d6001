"""The backend protocol and one module per framework."""

"""Renderings of Results: terminal, JSON, JUnit, Markdown and HTML."""

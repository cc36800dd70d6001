"""Builds the manual. `python -m docs.tools` fills in the generated parts of the pages from the code."""

"""`make cuda`: everything that can be run on a device, offline and in parts. See docs/contributing.md."""

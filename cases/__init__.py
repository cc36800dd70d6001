"""The catalogue's cases, one module per family. Installed as `harness.catalogue`."""

"""Whether a whole run is strict, as under `pytest --harness-strict`."""

everywhere = False

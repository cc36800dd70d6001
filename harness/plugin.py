"""So that `pytest -p harness.plugin` loads the plugin."""

pytest_plugins = ["gradient_harness_plugin"]

"""A pytest plugin for `harness run`: with `-m first_case`, each op runs one case, in every dtype."""

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "first_case: an item of the first case of its op")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    first = {}
    for item in items:
        if not item.entry.invalid and first.setdefault(item.entry.op, item.entry.label) == item.entry.label:
            item.add_marker("first_case")

"""The catalogue's ops, one module per family. Each op is also an attribute: `harness.reference.softmax`."""

import functools
import importlib
import pkgutil

from harness.model.op import Op


@functools.cache
def catalogue_ops() -> dict[str, Op]:
    modules = [
        importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)
    ]
    found = {
        value.name: value for module in modules for value in vars(module).values() if isinstance(value, Op)
    }
    return dict(sorted(found.items()))


def __getattr__(name: str) -> Op:
    families = {module.name for module in pkgutil.iter_modules(__path__)}
    if name.startswith("__") or name in families or name not in catalogue_ops():
        raise AttributeError(f"the catalogue has no op {name!r}")
    return catalogue_ops()[name]

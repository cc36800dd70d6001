"""Sending the user's function to the ranks."""

import io
import marshal
import sys
from contextlib import ExitStack
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from harness.model.errors import UsageError, one_line
from harness.process import pickling


class _Pickler(pickling._Pickler):
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the name of a lambda's file, which a rank's stack should show.
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(value: Any, fn: Any = None) -> bytes:
    """The module of `fn` is sent along if a rank could not import it by name."""
    with ExitStack() as stack, io.BytesIO() as file:
        module = _module_of(fn)
        if module and not _reaches_the_ranks(module.__name__):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _Pickler(file).dump(value)
        except Exception as error:
            raise UsageError(
                f"the function or an argument cannot be sent to the ranks: {one_line(error)}. "
                "Make process groups and meshes inside the function"
            ) from error
        return file.getvalue()


def _module_of(fn: Any) -> ModuleType | None:
    """Through a partial, or a bound method such as a Function's `apply`."""
    defined = getattr(fn, "func", fn)
    return sys.modules.get(getattr(getattr(defined, "__self__", defined), "__module__", None) or "")


def _reaches_the_ranks(name: str) -> bool:
    if name == "__main__" or name in cloudpickle.list_registry_pickle_by_value():
        return True
    package = name.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))

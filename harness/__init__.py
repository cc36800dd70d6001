"""Checks the outputs and gradients of kernels and tensor backends.

Names are handed on lazily, so that importing the package, as the pytest plugin does, imports no framework.
"""

import importlib
from typing import Any

# So that `pytest -p harness` loads the plugin.
pytest_plugins = ["gradient_harness_plugin"]

_NAMES_BY_MODULE = {
    "api": "check replay",
    "auditing.audit": "audit",
    "backends.declarations": "Conventions Limits",
    "backends.protocol": "Backend Run",
    "comparing.compare": "compare",
    "ranks.sharded": "sharded",
    "helpers.arrangements": "batch_permute combinations",
    "helpers.checker": "Checker",
    "helpers.lod": "create_lod_tensor create_random_int_lodtensor",
    "helpers.padding": "pad_sequences prepare_input_sequence",
    "model.ragged": "Ragged",
    "helpers.saving": "save_checkpoint save_permutation_error",
    "helpers.sequences": "sequence_pad sequence_pool sequence_reverse sequence_softmax sequence_unpad",
    "helpers.slices": "set_value",
    "model.call": "Call",
    "model.case": "Case Invalid cases",
    "model.errors": "UsageError",
    "model.inputs": "Input booleans constant indices masked nonzero normal permutations positive ragged real "
    "tied uniform values with_value",
    "model.op": "op",
    "model.result": "Outcome Result",
    "model.strictness": "Unproved VerificationError",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "reference":
        return importlib.import_module("harness.reference")
    if name not in _MODULES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(importlib.import_module(f"harness.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "reference"]

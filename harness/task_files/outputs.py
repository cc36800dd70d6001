"""A solution's outputs, in the order and under the names of the task's."""

from collections.abc import Iterator
from typing import Any

from harness.adapters.outputs import Form, disagreement, form_of, in_order_of
from harness.model.errors import Fault
from harness.model.tree import flatten_outputs


def matched(wanted: Form | None, result: Any) -> list[Any]:
    """The leaves of `result`, paired with the task's as `harness.check` pairs them."""
    found = form_of(result)
    labels, wanted_labels = list(_labels(found)), list(_labels(wanted))
    if len(labels) != len(wanted_labels):
        raise Fault(f"there are {len(labels)} outputs, not {len(wanted_labels)}")
    # A solution replaces the task for its callers, who use its names, and cannot unpack a dict by position.
    by_name = any(form and not form.is_sequence for form in (found, wanted))
    if (by_name or (any(labels) and any(wanted_labels))) and {*labels} != {*wanted_labels}:
        words = (", ".join(label or "nothing" for label in side) for side in (labels, wanted_labels))
        raise Fault("the outputs are named {}, not {}".format(*words))
    if why := disagreement(found, wanted):
        raise Fault(why)
    return flatten_outputs(in_order_of(wanted, result))


def output_names(form: Form | None) -> list[str]:
    labels = list(_labels(form))
    names = [
        f"the output {label}" if label and labels.count(label) == 1 else f"output {at}"
        for at, label in enumerate(labels)
    ]
    return ["the output"] if len(names) == 1 else names


def _labels(form: Form | None, path: tuple[str, ...] = ()) -> Iterator[str]:
    """For each leaf, the keys and fields on the way to it, joined by dots."""
    if form is None:
        yield ".".join(path)
        return
    for name, part in zip(form.names, form.parts):
        if name not in form.absent:
            yield from _labels(part, (*path, name) if isinstance(name, str) else path)

"""Which of the tensors that a function holds stands for which of a call's parameters and buffers."""

from collections.abc import Callable, Mapping, Sequence

import torch

from harness.adapters.torch.captures import CapturedTensor
from harness.adapters.torch.paths import STATE
from harness.adapters.torch.recipes import is_irregular, shape_of, unwrapped
from harness.model.call import Call
from harness.model.errors import UsageError
from harness.model.tree import Slot

Substitutions = dict[str, list[CapturedTensor]]
Rule = Callable[[CapturedTensor, CapturedTensor], bool]


def by_name_or_order(captured: Sequence[CapturedTensor], call: Call) -> Substitutions:
    """For the function that the call was made for or, in a replay, for its successor."""
    named = {held.name: held for held in captured}
    own = {held.name: shape_of(held.tensor) for held in captured if held.role != "constant"}
    # A tensor of a subclass may be several arrays, of any shapes.
    given = {
        name: call.arrays[slot.index].shape if type(slot) is Slot else own.get(name)
        for name, slot in call.kwargs[STATE].items()
    }
    if all(name in named and shape_of(named[name].tensor) == shape for name, shape in given.items()):
        return {name: [named[name]] for name in given}
    if list(own.values())[: len(given)] == list(given.values()):
        return {name: [named[other]] for name, other in zip(given, own)}
    raise UsageError(
        f"the function must have the saved parameters, by name or in order: it has {own}, not {given}"
    )


def counterparts(
    candidate: Mapping[str, CapturedTensor], reference: Sequence[CapturedTensor], by_position: bool
) -> Substitutions:
    """The reference's tensors for the function's. With `by_position` their values need not be the same."""
    same = {name: [x for x in reference if _is_same(held, x)] for name, held in candidate.items()}
    substitutions = {name: found for name, found in same.items() if found}
    free = [held for held in reference if not any(held in found for found in same.values())]

    def pair(rule: Rule) -> None:
        for name, captured in candidate.items():
            if name not in substitutions and (found := next((x for x in free if rule(captured, x)), None)):
                substitutions[name] = [found]
                free.remove(found)

    if by_position and all(any(_is_named_alike(held, x) for x in free) for held in candidate.values()):
        pair(_is_named_alike)
    pair(lambda a, b: _is_named_alike(a, b) and _is_equal(a, b))
    pair(_is_equal)
    if by_position:
        pair(_is_named_alike)
        for role in ("parameter", "buffer"):
            left = [name for name in candidate if name not in substitutions and candidate[name].role == role]
            spare = [held for held in free if held.role == role][: len(left)]
            if [_kind(candidate[name]) for name in left] == list(map(_kind, spare)):
                substitutions |= {name: [held] for name, held in zip(left, spare)}
    return substitutions


def _kind(captured: CapturedTensor) -> tuple[object, ...]:
    return shape_of(captured.tensor), captured.tensor.layout


def _values(captured: CapturedTensor) -> torch.Tensor:
    tensor = captured.tensor.detach()
    return unwrapped(tensor)[0] if is_irregular(tensor) else tensor


def _are_plain(*captured: CapturedTensor) -> bool:
    return all(type(held.tensor) in (torch.Tensor, torch.nn.Parameter) for held in captured)


def _is_same(a: CapturedTensor, b: CapturedTensor) -> bool:
    if a.tensor is b.tensor:
        return True
    dense = _are_plain(a, b) and not is_irregular(a.tensor)
    return dense and _is_alike(a, b) and a.tensor.is_cpu and a.tensor.is_set_to(b.tensor)


def _is_alike(a: CapturedTensor, b: CapturedTensor) -> bool:
    first, second = ((_kind(x), x.tensor.is_floating_point(), x.tensor.is_meta) for x in (a, b))
    return first == second


def _is_named_alike(a: CapturedTensor, b: CapturedTensor) -> bool:
    return a.local == b.local and b.role != "constant" and _is_alike(a, b)


def _is_equal(a: CapturedTensor, b: CapturedTensor) -> bool:
    if not _is_alike(a, b):
        return False
    mine = _values(a)
    other = _values(b).to(mine)
    # Tensors of all ones or all zeros are equal by chance.
    telling = a.role == b.role or (mine.numel() > 1 and bool((mine != mine.flatten()[0]).any()))
    return telling and torch.equal(mine, other)


def differs(candidate: CapturedTensor, reference: CapturedTensor) -> bool:
    """Whether the reference would lose its values by taking the function's."""
    given, own = candidate.tensor, reference.tensor
    if own is given or own.is_meta or not _are_plain(candidate, reference):
        return False
    return not torch.equal(mine := _values(candidate), _values(reference).to(mine))


def is_weight(candidate: CapturedTensor, reference: CapturedTensor) -> bool:
    """Whether training gives it its values, and not the code. A frozen parameter may be a mask or a table."""
    if candidate.tensor.requires_grad or reference.tensor.requires_grad:
        return True
    return reference.role == "parameter" and _is_freshly_initialised(_values(reference))


def _is_freshly_initialised(tensor: torch.Tensor) -> bool:
    """With zeros, with ones or with noise."""
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).float()
    distinct = values.flatten()[:4096].unique()
    if len(distinct) == 1:
        return float(distinct) in (0, 1)
    # Neighbours in a table are alike, and in noise they are not.
    steps = (values.diff(dim=axis).square().mean() for axis, size in enumerate(values.shape) if size > 4)
    return len(distinct) > min(values.numel() / 2, 32) and all(step > values.var() / 2 for step in steps)

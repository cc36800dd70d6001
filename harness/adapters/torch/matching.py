"""Which of the tensors that a function holds stands for which of a call's parameters and buffers."""

from collections.abc import Callable, Mapping, Sequence

import torch

from harness.adapters.torch.captures import CapturedTensor
from harness.adapters.torch.paths import STATE
from harness.model.call import Call
from harness.model.errors import UsageError
from harness.model.tree import Slot

Substitutions = dict[str, list[CapturedTensor]]
Rule = Callable[[CapturedTensor, CapturedTensor], bool]


def by_name_or_order(captured: Sequence[CapturedTensor], call: Call) -> Substitutions:
    """For the function that the call was made for or, in a replay, for its successor."""
    named = {each.name: each for each in captured}
    own = {each.name: tuple(each.tensor.shape) for each in captured if each.role != "constant"}
    # A tensor of a subclass may be several arrays, of any shapes.
    given = {
        name: call.arrays[slot.index].shape if type(slot) is Slot else own.get(name)
        for name, slot in call.kwargs[STATE].items()
    }
    if all(name in named and named[name].tensor.shape == shape for name, shape in given.items()):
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
    substitutions = {
        name: same
        for name, captured in candidate.items()
        if (same := [x for x in reference if _is_same(captured, x)])
    }
    free = [each for each in reference if not any(each in taken for taken in substitutions.values())]

    def pair(rule: Rule) -> None:
        for name, captured in candidate.items():
            if name not in substitutions and (found := next((x for x in free if rule(captured, x)), None)):
                substitutions[name] = [found]
                free.remove(found)

    if by_position and all(
        any(_is_named_alike(captured, x) for x in free) for captured in candidate.values()
    ):
        pair(_is_named_alike)
    pair(lambda a, b: _is_named_alike(a, b) and _is_equal(a, b))
    pair(_is_equal)
    if by_position:
        pair(_is_named_alike)
        for role in ("parameter", "buffer"):
            left = {
                name: captured
                for name, captured in candidate.items()
                if name not in substitutions and captured.role == role
            }
            spare = [each for each in free if each.role == role][: len(left)]
            if [each.tensor.shape for each in left.values()] == [each.tensor.shape for each in spare]:
                substitutions |= {name: [each] for name, each in zip(left, spare)}
    return substitutions


def _is_same(a: CapturedTensor, b: CapturedTensor) -> bool:
    if a.tensor is b.tensor:
        return True
    plain = all(type(each.tensor) in (torch.Tensor, torch.nn.Parameter) for each in (a, b))
    return plain and _is_alike(a, b) and a.tensor.is_cpu and a.tensor.is_set_to(b.tensor)


def _is_alike(a: CapturedTensor, b: CapturedTensor) -> bool:
    first, second = ((x.shape, x.layout, x.is_floating_point(), x.is_meta) for x in (a.tensor, b.tensor))
    return first == second


def _is_named_alike(a: CapturedTensor, b: CapturedTensor) -> bool:
    return a.local == b.local and b.role != "constant" and _is_alike(a, b)


def _is_equal(a: CapturedTensor, b: CapturedTensor) -> bool:
    if not _is_alike(a, b):
        return False
    mine, other = a.tensor.detach(), b.tensor.detach().to(a.tensor)
    # Tensors of all ones or all zeros are equal by chance.
    telling = a.role == b.role or (mine.numel() > 1 and bool((mine != mine.flatten()[0]).any()))
    return telling and torch.equal(mine, other)


def differing(
    candidate: Mapping[str, CapturedTensor], substitutions: Mapping[str, Sequence[CapturedTensor]]
) -> list[str]:
    """The tensors whose values the reference would lose by taking the function's."""
    plain = (torch.Tensor, torch.nn.Parameter)
    return [
        name
        for name, (reference, *_) in substitutions.items()
        if reference.tensor is not candidate[name].tensor
        and type(reference.tensor) in plain
        and type(candidate[name].tensor) in plain
        and not reference.tensor.is_meta
        and not torch.equal(
            candidate[name].tensor.detach(), reference.tensor.detach().to(candidate[name].tensor)
        )
    ]


def is_weight(candidate: CapturedTensor, reference: CapturedTensor) -> bool:
    """Whether training gives it its values, and not the code. A frozen parameter may be a mask or a table."""
    if candidate.tensor.requires_grad or reference.tensor.requires_grad:
        return True
    return reference.role == "parameter" and _is_freshly_initialised(reference.tensor.detach())


def _is_freshly_initialised(tensor: torch.Tensor) -> bool:
    """With zeros, with ones or with noise."""
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).float()
    distinct = values.flatten()[:4096].unique()
    if len(distinct) == 1:
        return float(distinct) in (0, 1)
    # Neighbours in a table are alike, and in noise they are not.
    steps = (values.diff(dim=axis).square().mean() for axis, size in enumerate(values.shape) if size > 4)
    return len(distinct) > min(values.numel() / 2, 32) and all(step > values.var() / 2 for step in steps)

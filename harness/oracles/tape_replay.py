"""Running a tape again in float64, with or without the rounding errors of a narrower dtype."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from harness.backends.device_array import in_place
from harness.model.dtypes import FLOAT32_ROUNDOFF
from harness.oracles.op_log import ROUNDOFFS, WIDER, is_stock, op_name, tensors_in
from harness.oracles.rounding.noise import Noise
from harness.oracles.rounding.precision import Precision
from harness.oracles.rounding.torch_rounding import Rounding
from harness.oracles.tape import Mark, Memory, Op, Tape, View, map_nested


class Errors:
    """The rounding errors of one run, at their real size. Runs 1 and 2 have opposite ones, and so on."""

    def __init__(self, run: int, roundoff: float, exact: Collection[Memory] | None = None) -> None:
        """`exact` is for an update: it holds the parameters, and all else is as narrow as they are."""
        self._run, self._roundoff, self._exact = run, roundoff, exact
        self._modes: dict[float, tuple[Noise, Rounding]] = {}

    def of(self, memories: Sequence[Memory], learned: bool) -> tuple[Noise, Rounding] | None:
        """A result is no finer than the reference has it. What depends on no parameter is float32."""
        if self._exact and any(memory in self._exact for memory in memories):
            return None
        least = self._roundoff if learned or self._exact is not None else FLOAT32_ROUNDOFF
        roundoff = max([least, *(ROUNDOFFS.get(memory.dtype, 0.0) for memory in memories)])
        if roundoff not in self._modes:
            seed = 16 * ((self._run + 1) // 2) + len(self._modes)
            noise = Noise(seed, 1.0 if self._run % 2 else -1.0, Precision(roundoff))
            self._modes[roundoff] = noise, Rounding(noise)
        return self._modes[roundoff]

    @property
    def smooth(self) -> bool:
        return all(noise.smooth for noise, _ in self._modes.values())

    @property
    def used(self) -> set[str]:
        return {name for noise, _ in self._modes.values() for name in noise.used}


def replay(tape: Tape, marks: Sequence[Mark], errors: Errors | None) -> Iterator[tuple[int, torch.Tensor]]:
    """Each mark's index and value, as soon as it is known. The value is valid until the next is asked for."""
    positions = set(tape.leading_to(marks))
    due: dict[int, list[int]] = {}
    last_use = {memory: at for at in sorted(positions) for memory in tape.ops[at - 1].reads}
    for index, (view, position) in enumerate(marks):
        due.setdefault(position, []).append(index)
        last_use[view.memory] = max(position, last_use.get(view.memory, 0))
    run = _Run(errors)
    for position in sorted({*positions, *due, *tape.overrides}):
        used = [marks[index].view.memory for index in due.get(position, ())]
        if position in positions:
            run.apply(op := tape.ops[position - 1])
            used += [*op.reads, *op.changes]
        for index in due.get(position, ()):
            yield index, run.tensor(marks[index].view)
        for view, value in tape.overrides.get(position, ()):
            if last_use.get(view.memory, 0) > position:
                run.tensor(view).copy_(value)
        for memory in used:
            if last_use.get(memory, 0) <= position:
                run.buffers.pop(memory, None)


class _Run:
    def __init__(self, errors: Errors | None) -> None:
        self._errors = errors
        self.buffers: dict[Memory, torch.Tensor] = {}

    def tensor(self, view: View) -> torch.Tensor:
        memory = view.memory
        if memory not in self.buffers:
            assert memory.initial is not None
            self.buffers[memory] = memory.initial.to(_wide(memory.dtype), copy=True)
            self._round(self.buffers[memory], memory, memory.learned)
        return self.buffers[memory].as_strided(view.shape, view.strides, view.offset)

    def apply(self, op: Op) -> None:
        args, kwargs = map_nested(self._operand, (op.args, op.kwargs))
        rounding = self._errors.of(op.changes, True) if self._errors and op.learned else None
        rounded, result = False, self
        with torch.set_grad_enabled(op.grad_mode):
            # A library's kernel may take float64 for its own dtype, and some of torch's refuse it.
            if is_stock(op.func):
                with suppress(RuntimeError):
                    run = rounding[1].__torch_dispatch__ if rounding else _plainly
                    result = run(op.func, (), args, kwargs)
                    rounded = bool(rounding) and result is not None and op_name(op.func) != "_to_copy"
            if result is self:
                result = self._in_own_dtypes(op)
        for view, tensor in zip(op.results, tensors_in(result)):
            if view:
                self._keep(view, tensor)
        for view in () if rounded else filter(None, (*op.writes, *op.results)):
            self._round(self.tensor(view), view.memory, op.learned)

    def _operand(self, value: Any) -> Any:
        if isinstance(value, View):
            return self.tensor(value)
        return _wide(value) if isinstance(value, torch.dtype) else value

    def _in_own_dtypes(self, op: Op) -> Any:
        copies: dict[View, torch.Tensor] = {}

        def narrowed(value: Any) -> Any:
            is_view = isinstance(value, View)
            return copies.setdefault(value, self.tensor(value).to(value.memory.dtype)) if is_view else value

        args, kwargs = map_nested(narrowed, (op.args, op.kwargs))
        result = op.func(*args, **kwargs)
        for view in op.writes:
            self.tensor(view).copy_(copies[view])
        return result

    def _keep(self, view: View, tensor: torch.Tensor) -> None:
        """In the layout that it had, on which the views of it rely."""
        memory, dtype = view.memory, _wide(view.memory.dtype)
        layout = tensor.dtype, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()
        if (
            layout == (dtype, view.strides, view.offset, memory.size * dtype.itemsize)
            and not tensor.is_conj()
        ):
            self.buffers[memory] = tensor.as_strided([memory.size], [1], 0)
        else:
            self.buffers[memory] = torch.zeros(memory.size, dtype=dtype, device=memory.device)
            self.tensor(view).copy_(tensor)

    def _round(self, tensor: torch.Tensor, memory: Memory, learned: bool) -> None:
        if not (self._errors and tensor.dtype in WIDER.values() and tensor.numel()) or 0 in tensor.stride():
            return
        # A mask, a position or a label is held exactly.
        if not learned and not tensor.is_complex() and bool((tensor == tensor.round()).all()):
            return
        if rounding := self._errors.of([memory], learned):
            rounding[0].stored(in_place(tensor), in_place=True)


def _plainly(func: Any, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return WIDER.get(dtype, dtype)

"""The script of a failure in PyTorch."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness.backends import torch_ops
from harness.failures.script_writer import Writer
from harness.failures.source import NotSeparable, backend_source
from harness.failures.source_overrides import overrides_source
from harness.failures.wording import literal
from harness.model.dtypes import Array, dtype_of
from harness.model.errors import UsageError
from harness.model.layouts import is_plain, storage_of

# The variants of the check `modes` that a script can show.
_MODES = ("no-grad", "unused-output", "unfrozen")


class TorchWriter(Writer):
    framework = "torch"
    imports = {"import torch": {module.__name__: module for module in torch_ops.NAMESPACES}}

    def source(self) -> tuple[list[str], str]:
        backend: Any = self.task.backend
        statements, kernel = super().source()
        # What the calls run inside.
        self._contexts = ["torch.no_grad()"] if self.sample.variant == "no-grad" else []
        if self.sample.check == "modes" and self.sample.variant not in _MODES:
            raise UsageError(f"--script cannot write the variant {self.sample.variant}: replay it instead")
        try:
            if self.sample.check == "forms":
                raise NotSeparable
            statements = [*overrides_source(backend, self.device), *statements]
        except NotSeparable:
            statements, kernel = backend_source(backend, self.call.op)
            self._contexts.append(f"backend.session({self.device!r})")
        if self.sample.check == "forms":
            if not self.call.wrt:
                self._contexts.append("torch.inference_mode()")
            self._contexts += [f"backend.in_form({self.sample.variant!r}) as form", "form"]
        return statements, f"torch.compile({kernel}, fullgraph=True)" if backend.compiles else kernel

    def tensor(self, array: Array, key: str = "", index: int = 0) -> str:
        if stored := self.stored(array, key, index):
            if self.device == "cpu":
                return stored
            return f"torch.empty(0, dtype={stored}.dtype, device={self.device!r}).set_(" + (
                f"{stored}.untyped_storage().to(device={self.device!r}), {stored}.storage_offset(), "
                f"{stored}.shape, {stored}.stride())"
            )
        options = f"dtype=torch.{dtype_of(array).name}"
        if self.device != "cpu":
            options += f", device={self.device!r}"
        if not array.size:
            return f"torch.empty({array.shape}, {options})"
        if is_plain(array):
            return f"torch.tensor({literal(array)}, {options})"
        storage, strides, offset = storage_of(array)
        return f"torch.tensor({literal(storage)}, {options}).as_strided({array.shape}, {strides}, {offset})"

    def body(self) -> Iterator[str]:
        tracked = [*self.wanted, *(f"g{index}" for index in self.pulled if self.kind == "second derivative")]
        for name, tensor in self.tensors().items():
            yield f"{name} = {tensor}.requires_grad_()" if name in tracked else f"{name} = {tensor}"
        if self._contexts:
            yield f"with {', '.join(self._contexts)}:"
        for line in (*self._calling(), *(self._computing() if self.kind else self._showing())):
            yield f"    {line}" if self._contexts else line
        if self.kind:
            yield from self.comparing()

    def _invocation(self, tensors: Sequence[str]) -> str:
        copies = [f"{name}.clone()" if at in self.call.mutates else name for at, name in enumerate(tensors)]
        return self.invocation(copies)

    def _backward(self, sign: str = "", options: str = "") -> str:
        outputs = ", ".join(self.outputs[index] for index in self.pulled)
        cotangents = ", ".join(f"{sign}g{index}" for index in self.pulled)
        arguments = f"[{outputs}], [{', '.join(self.wanted)}], [{cotangents}]{options}"
        return f"torch.autograd.grad({arguments}, materialize_grads=True)"

    def _calling(self) -> Iterator[str]:
        variant = self.sample.variant
        if variant == "poisoned-memory":
            yield "torch.use_deterministic_algorithms(True, warn_only=True)  # fills fresh memory with NaN"
        if self.kind == "tangent":
            yield "torch.autograd.forward_ad.enter_dual_level()"
            for index in self.call.wrt:
                name = self.names[index]
                yield f"{name} = torch.autograd.forward_ad.make_dual({name}, t{index})"
        if not self.kind:
            yield from self._printing_tensors("before")
        yield f"result = {self._invocation(self.names)}"
        if variant == "interleaved":
            floating = [dtype_of(array).inexact for array in self.call.arrays]
            others = [f"0.75 * {name}" if scaled else name for name, scaled in zip(self.names, floating)]
            yield f"{self._invocation(others)}  # another forward in between"

    def _printing_tensors(self, when: str) -> Iterator[str]:
        # A saved failure tells of an overwritten tensor in its headline alone.
        if "overw" in self.part["headline"]:
            tensors = [*self.names, *(f"g{index}" for index in self.pulled)]
            yield f"print('{when}:', {', '.join(tensors)})"

    def _showing(self) -> Iterator[str]:
        """For a failure in which no value was compared, such as an exception."""
        yield f"print('result:', {', '.join(self.outputs)})"
        if self.pulled and self.call.wrt:
            yield f"print('gradients:', {self._backward()})"
        elif self.call.wrt and not self.sample.check:
            yield f"{self.outputs[0]}.backward(torch.ones_like({self.outputs[0]}))"
        yield from self._printing_tensors("after")

    def _computing(self) -> Iterator[str]:
        """Statements that leave the wrong tensor in `got`."""
        position = self.position
        if self.kind == "output":
            yield f"got = torch.as_tensor({self.outputs[position]})"
        elif self.kind == "tangent":
            yield f"got = torch.autograd.forward_ad.unpack_dual({self.outputs[position]}).tangent"
        elif self.kind == "second derivative":
            yield f"grads = {self._backward(options=', create_graph=True')}"
            terms = " + ".join(
                f"(grads[{at}] * t{index}.conj()).real.sum()" for at, index in enumerate(self.call.wrt)
            )
            yield f"(got,) = torch.autograd.grad({terms}, {self.leaf()}, materialize_grads=True)"
        elif self.sample.variant == "second-backward":
            yield self._backward(options=", retain_graph=True")
            yield f"got = -{self._backward('-')}[{self.call.wrt.index(position)}]"
        else:
            yield f"got = {self._backward()}[{self.call.wrt.index(position)}]"

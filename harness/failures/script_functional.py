"""The script of a failure in a framework that differentiates functions, as JAX and MLX do."""

from collections.abc import Iterator, Sequence

from harness.failures.script_writer import Writer
from harness.failures.wording import literal
from harness.model.dtypes import Array


class FunctionalWriter(Writer):
    def vjp(self, function: str, primals: Sequence[str], cotangents: Sequence[str]) -> str:
        """An expression for the list of gradients. `function` returns a list."""
        raise NotImplementedError

    def jvp(self, function: str, primals: Sequence[str], tangents: Sequence[str]) -> str:
        """An expression for the list of the outputs' tangents."""
        raise NotImplementedError

    def dense(self, module: str, dtype: str, array: Array, key: str, index: int) -> str:
        """An expression for the array's values, in a module that has NumPy's `array` and `zeros`."""
        if not array.size:
            return f"{module}.zeros({array.shape}, {dtype})"
        stored = self.stored(array, key, index)
        return f"{module}.array({f'{stored}.tolist()' if stored else literal(array)}, {dtype})"

    def running(self, names: Sequence[str], statements: Sequence[str], wrong: str) -> list[str]:
        """Statements that run `statements` on the tensors `names`, and leave `wrong` in `got`."""
        return [*statements, f"got = {wrong}"]

    def body(self) -> Iterator[str]:
        tensors = self.tensors()
        yield from (f"{name} = {tensor}" for name, tensor in tensors.items())
        yield from self.running(list(tensors), *self._computing())
        yield from self.comparing() if self.kind else ["print('got:', got)"]

    def _computing(self) -> tuple[list[str], str]:
        """Statements, and then an expression for what is wrong."""
        wanted, position = self.wanted, self.position
        cotangents, tangents = [f"g{at}" for at in self.pulled], [f"t{at}" for at in self.call.wrt]
        if self.kind == "tangent":
            return self._forward([position]), f"{self.jvp('forward', wanted, tangents)}[0]"
        if self.kind == "output" or not wanted:
            wrong = self.outputs[position] if self.kind else "result"
            return [f"result = {self.invocation(self.names)}"], wrong
        if not cotangents:
            # It raised or crashed before there were any, in the forward or in the backward.
            statements = [f"result = {self.invocation(self.names)}", *self._forward([0])]
            return statements, self.vjp("forward", wanted, [self.outputs[0]])
        forward, gradients = self._forward(self.pulled), self.vjp("forward", wanted, cotangents)
        if self.kind != "second derivative":
            return forward, f"{gradients}[{self.call.wrt.index(position)}]" if self.kind else gradients
        leaves = [*wanted, *cotangents]
        statements = [*forward, *definition("gradients", leaves, [], gradients)]
        return statements, f"{self.vjp('gradients', leaves, tangents)}[{leaves.index(self.leaf())}]"

    def _forward(self, positions: Sequence[int]) -> list[str]:
        outputs = ", ".join(self.outputs[at] for at in positions)
        return definition("forward", self.wanted, [f"result = {self.invocation(self.names)}"], f"[{outputs}]")


def definition(name: str, parameters: Sequence[str], statements: Sequence[str], value: str) -> list[str]:
    lines = [*statements, f"return {value}"]
    return ["", f"def {name}({', '.join(parameters)}):", *(f"    {line}".rstrip() for line in lines), ""]

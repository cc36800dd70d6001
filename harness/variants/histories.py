"""Several calls of one module, with what a training loop does between them.

Any other run gives a module new stand-ins for its parameters, and undoes what it stores in its attributes.
Through one history it keeps both, as it does in use.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from harness.backends.torch import differentiate
from harness.model import objects
from harness.model.call import Call
from harness.oracles import autograd_graph
from harness.oracles.native_run import NativeRun
from harness.torch_private import version_of

Values = Mapping[str, torch.Tensor]
Arguments = tuple[Sequence[Any], dict[str, Any]]


def is_ordinary(value: Any) -> bool:
    """Whether it is a dense tensor that holds its own elements."""
    usual = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return usual and not (value.is_nested or value.is_meta)


class Session:
    """What a history can do. `fn` is a user's function as the torch adapter wraps it, with its stand-ins."""

    def __init__(self, fn: Any, run: Callable[..., list[Any]], arguments: Arguments, state: Values) -> None:
        self._fn, self._run, self._arguments, self._state = fn, run, arguments, state
        self.modules: list[torch.nn.Module] = fn.captures.modules
        self._modes = [module.training for module in self.modules]
        inner = {id(child) for module in self.modules for child in module.children()}
        self._roots = [module for module in self.modules if id(module) not in inner]
        self._tables = [(ref, ref.get()) for ref in (*fn.captures.attributes, *fn.captures.tables)]
        self._copies = [held.current() for held in (*fn.copied_in_history, *fn.private)]
        # Whether a change of mode wrote into a weight, as merging an adapter does.
        self.has_merged = False
        # The buffers as the judged call found them. None until it is reached.
        self.start: dict[str, torch.Tensor] | None = None
        self._end: Values = {}

    def judged(self, training: bool | None = None) -> list[Any]:
        """The call whose results are compared, after a change to this mode."""
        self.start = {name: tensor.detach().clone() for name, tensor in self.buffers.items()}
        if training is not None:
            self.train(training)
        if self._fn.seeds:
            self._fn.seeds.reset(False)
        outputs = self._run(*self._arguments)
        self._end = self.buffers
        return outputs

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        now = {name: held.current() for name, held in self._fn.captured.items() if held.role == "buffer"}
        return {name: tensor for name, tensor in now.items() if is_ordinary(tensor)}

    @property
    def has_written(self) -> bool:
        """Whether the buffers have changed since the judged call began."""
        return any(not torch.equal(self._end.get(name, x), x) for name, x in (self.start or {}).items())

    @property
    def stored(self) -> list[Any]:
        """What the module has put into its attributes so far, besides its mode and its parameters."""
        pairs = ((before, ref.get()) for ref, before in self._tables)
        return [
            new
            for old, now in pairs
            for key, new in now.items()
            if key != "training" and old.get(key) is not new
        ]

    @property
    def marks(self) -> list[int]:
        """They change with every write to an attribute, for as long as `stored` is kept."""
        return [*map(id, self.stored), *map(version_of, self._copies)]

    def call(self, call: Call, backward: bool = False, in_place: bool = False, halved: bool = False) -> None:
        """On copies of that call's inputs, in bfloat16 if `halved`. `in_place` reuses the judged call's."""
        own = objects.leaves(self._arguments, torch.Tensor)

        def cast(leaf: Any, path: str) -> Any:
            if not (torch.is_tensor(leaf) and path in own):
                return leaf
            return leaf.to(torch.bfloat16 if halved and leaf.is_floating_point() else own[path].dtype)

        with torch.inference_mode(False):
            run = NativeRun(None, call)
            arguments = objects.copied((tuple(run.args), run.kwargs), cast)
        with ExitStack() as stack:
            if in_place:
                state = set(map(id, self._state.values()))
                for path, new in objects.leaves(arguments, torch.Tensor).items():
                    if id(own[path]) not in state:
                        stack.callback(_write, own[path], own[path].detach().clone())
                        _write(own[path], new)
                arguments = self._arguments
            outputs = self._run(*arguments)
            given = [*objects.leaves(arguments, torch.Tensor).values(), *self._state.values()]
            if backward and (roots := autograd_graph.tracked(outputs)):
                self._backward(roots, autograd_graph.tracked(given))

    def _backward(self, roots: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        weights = [torch.linspace(0.5, 1.5, root.numel()).to(root).view(root.shape) for root in roots]
        if not self._fn.accumulated:
            differentiate(roots, inputs, weights, repeatable=self.start is not None)
            return
        torch.autograd.backward(roots, weights, retain_graph=self.start is not None)
        for tensor in inputs:
            tensor.grad = None

    def train(self, training: bool | None) -> None:
        """By `train`, which a module may override. With None, back to the modes of the example."""
        watched = filter(is_ordinary, self._state.values() if overrides_train(self.modules) else ())
        before = [(x, version_of(x), x.detach().clone()) for x in watched]
        modes = dict(zip(self.modules, self._modes))
        for root in self._roots:
            root.train(modes[root] if training is None else training)
        for module, mode in modes.items() if training is None else ():
            module.training = mode
        self.has_merged |= any(
            version_of(x) != version or not torch.equal(x, old) for x, version, old in before
        )

    def parameters(self, names: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {name: self._state[name].detach().clone() for name in names}

    def assign(self, values: Values, through_data: bool = False) -> None:
        for name, new in values.items():
            _write(self._state[name].data if through_data else self._state[name], new)

    def load(self, values: Values) -> None:
        """From a checkpoint that was saved when the parameters had these values."""
        before = self.parameters(values)
        self.assign(values, through_data=True)
        saved = [objects.copied(root.state_dict(), _cloned) for root in self._roots]
        self.assign(before, through_data=True)
        for root, checkpoint in zip(self._roots, saved):
            root.load_state_dict(checkpoint)
        # Those that belong to no module.
        self.assign({name: new for name, new in values.items() if not torch.equal(self._state[name], new)})

    def lengthen(self, length: int, times: int) -> None:
        """Each list argument of this length gets copies of its entries in front of them."""

        def longer(value: Any) -> Any:
            if type(value) is not list or len(value) != length:
                return value
            return [entry for _ in range(times - 1) for entry in objects.copied(value, _cloned)] + value

        args, kwargs = self._arguments
        self._arguments = tuple(map(longer, args)), {key: longer(value) for key, value in kwargs.items()}

    def resume(self) -> None:
        """As in a new process: the attributes are a fresh module's, and the checkpoint is this one's."""
        saved = [objects.copied(root.state_dict(), _cloned) for root in self._roots]
        for ref, before in self._tables:
            ref.set(before)
        for root, checkpoint in zip(self._roots, saved):
            root.load_state_dict(checkpoint)


def _cloned(leaf: Any, _: str) -> Any:
    return leaf.clone() if torch.is_tensor(leaf) else leaf


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(values)


# It gives the outputs of the session's judged call.
History = Callable[[Session], list[Any]]


def overrides_train(modules: Sequence[torch.nn.Module]) -> bool:
    return any(type(module).train is not torch.nn.Module.train for module in modules)


def with_frozen_norms(session: Session) -> list[Any]:
    for norm in inner_norms(session.modules):
        norm.eval()
    return session.judged()


def inner_norms(modules: Sequence[torch.nn.Module]) -> list[torch.nn.Module]:
    inner = dict.fromkeys(child for module in modules for child in module.children())
    return [child for child in inner if getattr(child, "running_var", None) is not None]


def entering(training: bool | None) -> History:
    """By way of training mode, where a module drops what it has cached for inference."""

    def history(session: Session) -> list[Any]:
        session.train(True)
        session.train(training)
        return session.judged()

    return history


@contextmanager
def living(history: History, *functions: Any) -> Iterator[list[Session]]:
    """Each call of these functions, and of their copies, runs the history. It yields their sessions."""
    sessions: list[Session] = []

    def recorded(session: Session) -> list[Any]:
        sessions[1:] = [session]
        return history(session)

    with ExitStack() as stack:
        for fn in functions:
            if (histories := getattr(fn, "histories", None)) is not None:
                histories.append(recorded)
                stack.callback(histories.pop)
        yield sessions

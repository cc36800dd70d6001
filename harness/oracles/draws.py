"""Random functions in float64. The same seed is not enough: what torch draws depends on dtype and layout.

So the numbers that the function draws in the call's own dtypes are recorded, and handed to every wider run.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from harness import torch_private
from harness.backends.protocol import Arrays
from harness.model.call import Call
from harness.model.dtypes import Array, dtype_of, round_to
from harness.oracles.native_run import NativeRun
from harness.oracles.op_log import op_name, tensors_in
from harness.oracles.protocol import Evaluation
from harness.oracles.rounding.noise import Noise
from harness.oracles.torch_callable import TorchOracle
from harness.torch_private import Mode

# The random ops whose results are plain numbers. Others, such as fused attention, compute as they draw.
_DRAWS = frozenset(
    """rand randn randint randperm random uniform normal bernoulli exponential geometric cauchy log_normal
    multinomial poisson binomial native_dropout""".split()
)
# Gamma, Chi2 and StudentT draw with the first, and Dirichlet and Beta with the second.
REJECTION_SAMPLERS = ("_standard_gamma", "_sample_dirichlet")
# The generator's state, the op, the shape and the parameters; then what was drawn, and the state after that.
Draws = dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]]


def draw_name(func: Any) -> str | None:
    name = op_name(func).removesuffix("_like")
    return name if name in _DRAWS else None


class Replay(Mode):
    """Gives a random op what it drew before from the same state of its generator."""

    def __init__(self, draws: Draws, records: bool = False) -> None:
        super().__init__()
        self._draws, self._records = draws, records
        # By id: a tensor that was given recorded numbers, and those in their own dtype.
        self._given: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if name := draw_name(func):
            return self._draw(name, func, args, kwargs)
        if args and id(args[0]) in self._given:
            if op_name(func) == "detach":
                # A factory function hands back an alias of what it made.
                alias = func(*args)
                self._given[id(alias)] = alias, self._given[id(args[0])][1]
                return alias
            if op_name(func) in ("lt", "le", "gt", "ge") and func.__name__.endswith(("t.Scalar", "e.Scalar")):
                # In half precision the threshold is rounded too, and many draws hit it exactly.
                return func(self._given[id(args[0])][1], *args[1:])
            if torch_private.schema_of(func).is_mutable:
                del self._given[id(args[0])]
        return func(*args, **kwargs)

    def _draw(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        get, put = _generator_state(args, kwargs)
        before, result = get().numpy().tobytes(), func(*args, **kwargs)
        drawn = result[1] if name == "native_dropout" else result
        # The first tensor of most only gives the shape. Any other holds probabilities or means.
        in_place = bool(args) and args[0] is drawn
        shaping = in_place or op_name(func).endswith("_like") or name == "native_dropout"
        conditional = any(torch.is_tensor(arg) for arg in args[1 if shaping else 0 :])
        parameters = tuple(arg for arg in args if isinstance(arg, int | float))
        key = conditional, before, name, tuple(drawn.shape), parameters
        if key not in self._draws:
            if self._records:
                self._draws[key] = drawn.clone(), get()
            return result
        numbers, after = self._draws[key]
        put(after)
        self._given[id(drawn)] = drawn.copy_(numbers), numbers
        if name == "native_dropout" and args[2] is not False and args[1] < 1:
            result[0].copy_(args[0] * drawn / (1 - args[1]))
        return result


def _generator_state(args: Any, kwargs: dict[str, Any]) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """The getter and the setter of the state that a random op draws from."""
    if (generator := kwargs.get("generator")) is not None:
        return generator.get_state, generator.set_state
    device = torch.device(kwargs.get("device") or next((x.device for x in tensors_in(args)), "cpu"))
    if device.type == "cpu":
        return torch.get_rng_state, torch.set_rng_state
    module = torch.get_device_module(device)
    return lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)


def is_replaying() -> bool:
    """Whether a run in wider dtypes is under way, which must draw recorded numbers."""
    modes = torch_private.dispatch_mode_stack()
    return any(isinstance(mode, Replay) and not mode._records for mode in modes)


class Tapes:
    """The draws for each call: the function's, and any others that the reference needs."""

    def __init__(self, fn: Any, reference: Any, example: Call) -> None:
        self._fn, self._reference = fn, reference
        self._dtypes = example.dtypes
        self._draws: WeakKeyDictionary[Call, Draws] = WeakKeyDictionary()

    def is_recast(self, call: Call) -> bool:
        return call.dtypes != self._dtypes

    def replaying(self, call: Call) -> Replay:
        if call not in self._draws:
            draws = self.record(self._fn, call, {})
            if self._reference is not None:
                # The reference's probabilities are its own.
                fixed = {key: value for key, value in draws.items() if not key[0]}
                draws |= self.record(self._reference, call, fixed)
            self._draws[call] = draws
        return Replay(self._draws[call])

    def record(self, fn: Any, call: Call, draws: Draws) -> Draws:
        arrays = [
            array if dtype_of(array) is dtype else round_to(array, dtype)
            for array, dtype in zip(call.arrays, self._dtypes)
        ]
        # The judge finds out for itself who refuses the call.
        NativeRun(fn, call.with_arrays(arrays)).run(Replay(draws, records=True))
        return draws


class ReplayingOracle(TorchOracle):
    # The same values in another layout meet another mask.
    has_many_answers = True

    def __init__(self, fn: Any, independent: bool, tapes: Tapes) -> None:
        super().__init__(fn, independent)
        self._tapes = tapes

    def evaluate(self, call: Call, arrays: Sequence[Array], noise: Noise | None = None) -> Evaluation:
        with self._tapes.replaying(call):
            evaluation = super().evaluate(call, arrays, noise)

        def pullback(cotangents: Arrays) -> Sequence[Array]:
            with self._tapes.replaying(call):
                return evaluation.pullback(cotangents)

        return evaluation._replace(pullback=pullback)

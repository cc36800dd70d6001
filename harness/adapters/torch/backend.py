"""The backend that runs a user's own function."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from harness.adapters.torch.compiling import always_compiling
from harness.adapters.torch.flat_function import end_loans
from harness.backends.protocol import Arrays, Run
from harness.backends.torch import TorchBackend
from harness.model.call import Call
from harness.model.dtypes import Array
from harness.oracles.draws import Tapes


class UsersFunction(TorchBackend):
    name = "torch"
    # Set for a random function, which in other dtypes than the example's must still draw the same numbers.
    tapes: Tapes | None = None

    def __init__(self, tapes: Tapes | None = None) -> None:
        self.tapes = tapes

    @contextmanager
    def session(self, device: str) -> Iterator[None]:
        with super().session(device), always_compiling():
            try:
                yield
            finally:
                end_loans()

    def _drawing(self, call: Call) -> AbstractContextManager[Any]:
        return self.tapes.replaying(call) if self.tapes and self.tapes.is_recast(call) else nullcontext()

    def forward(self, fn: Any, call: Call) -> Run:
        with self._drawing(call):
            run = super().forward(fn, call)

        def pullback(cotangents: Arrays) -> Arrays:
            assert run.pullback is not None
            with self._drawing(call):
                return run.pullback(cotangents)

        return run._replace(pullback=pullback) if self.tapes else run

    def jvp(self, fn: Any, call: Call, tangents: Sequence[Array]) -> Arrays:
        with self._drawing(call):
            return super().jvp(fn, call, tangents)

    def second_order(
        self, fn: Any, call: Call, cotangents: Arrays, tangents: Sequence[Array]
    ) -> tuple[Arrays, Arrays]:
        with self._drawing(call):
            return super().second_order(fn, call, cotangents, tangents)

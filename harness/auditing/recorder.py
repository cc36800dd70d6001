"""The dispatch mode that sees every op of the step, and hands each to what judges its kind."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from harness import torch_private
from harness.auditing.call_sites import CallSite
from harness.auditing.compiled import ReachesOtherRanks
from harness.auditing.interception import Interceptor
from harness.auditing.ops import ObservedOp
from harness.auditing.reading import unobserved
from harness.auditing.scheduler import Scheduler
from harness.auditing.schemas import Given, Schema, schema_of, tensors_in
from harness.auditing.watchers import Watchers

_KEYS = torch_private.DispatchKey


class Recorder(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler, self.watchers = scheduler, Watchers(scheduler, self)
        self.interceptor = Interceptor(self.watchers)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise compiled code would run eagerly, and the step would be another.
        return True

    @torch_private.hidden_from_compiler
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, watchers = kwargs or {}, self.watchers
        run: Callable[[], Any] = partial(func, *args, **kwargs)
        if watchers.is_astray or self._scheduler.closed:
            return run()
        self.interceptor.patch_torch()
        if not isinstance(func, torch_private.OpOverload):
            self._scheduler.leave_out(func.name(), "it is a higher-order op")
            return run()
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            # A subclass such as DTensor goes first, and we see the ops that it runs on plain tensors.
            return NotImplemented
        if watchers.running and torch_private.current_graph_task_id() < 0:
            # A backward that raised never said that it was over.
            watchers.running[:] = [effects for effects in watchers.running if not effects.in_backward]
        schema = schema_of(func)
        given = schema.given(args, kwargs)
        devices = [tensor.device.type for tensor in tensors_in(given)]
        device = devices[0] if devices else getattr(given.get("device"), "type", "cpu")
        if "meta" in (device, *devices):
            return run()
        referenced = self._scheduler.choices.reference(schema.label) is not None
        if _is_composite(func, device) and not referenced:
            # Autograd takes these apart, except in inference mode.
            return self._looking_inside(func, _KEYS.CompositeImplicitAutograd, args, kwargs)
        is_registered = func.namespace not in ("aten", "c10d") and not schema.idle
        if is_registered and _can_look_inside(func, device, given):
            run = partial(self._looking_inside, func, _kernel_key(func, device), args, kwargs)
            if (schema.collective or func.namespace == "fsdp") and not referenced:
                # A functional collective is made of those of c10d, and FSDP's copies of ATen's.
                return run()
        site = None if schema.idle else self._scheduler.sites.here()
        with unobserved():
            watchers.before_op(schema, given, site)
        if site is None:
            returned = run()
        elif not schema.collective and (func.namespace != "aten" or referenced):
            returned = self.interceptor.op(schema, args, kwargs, run)
        else:
            returned = self._built_in(schema, given, site, run)
        with unobserved():
            watchers.after_op(schema, given, returned)
        return returned

    def _built_in(self, schema: Schema, given: Given, site: CallSite, run: Callable[[], Any]) -> Any:
        if schema.collective and self.watchers.is_rerun:
            raise ReachesOtherRanks
        with unobserved():
            if schema.collective:
                finish = self.watchers.collectives.start(schema, given, site)
            else:
                finish = ObservedOp(self.watchers, schema, given, site).finish
        returned = run()
        if finish:
            with unobserved():
                finish(returned)
        return returned

    def _looking_inside(self, op: Any, key: Any, args: Any, kwargs: Given) -> Any:
        """Run the op's kernel under this mode, which then sees the ops that it is made of."""
        with self:
            return torch_private.run_kernel(op, key, *args, **kwargs)


def _can_look_inside(op: Any, device: str, given: Given) -> bool:
    """Whether calling its kernel directly skips nothing that the step does, such as the user's own modes."""
    tensors = list(tensors_in(given))
    plain = all(x.layout == torch.strided and not (x.is_conj() or x.is_neg()) for x in tensors)
    direct = plain and len({x.device for x in tensors}) <= 1 and not torch_private.dispatch_stack_length()
    return direct and _kernel_key(op, device) is not None


@cache
def _kernel_key(op: Any, device: str) -> Any:
    keys = (getattr(_KEYS, torch_private.dispatch_key_for_device(device)), _KEYS.CompositeExplicitAutograd)
    return next((key for key in keys if torch_private.has_kernel_for_key(op.name(), key)), None)


@cache
def _is_composite(op: Any, device: str) -> bool:
    if op.namespace != "aten" or not torch_private.has_kernel(op.name()):
        return False
    has = partial(torch_private.has_kernel_for_key, op.name())
    has_own = _kernel_key(op, device) is not None or has("CompositeExplicitAutogradNonFunctional")
    return has(_KEYS.CompositeImplicitAutograd) and not has_own

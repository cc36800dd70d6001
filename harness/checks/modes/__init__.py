"""`modes`: the other ways in which training and serving code calls a torch function."""

from harness.checks.modes import calling, later_state, long_lists, order, switching
from harness.judge.task import Task
from harness.model.result import Outcome
from harness.variants import torch_contexts
from harness.variants.variant import by_name


def inapplicable(task: Task) -> Outcome | None:
    return None if torch_contexts.applies(task) else Outcome("skipped", "these are modes of eager PyTorch")


VARIANTS = by_name(
    calling.no_grad,
    switching.in_eval,
    switching.in_training,
    switching.frozen_norms,
    calling.updated,
    later_state.later_state,
    later_state.accumulated,
    long_lists.long_lists,
    order.optimizer_step,
    order.earlier_calls,
    order.inference_first,
    order.used_twice,
    order.loaded,
    calling.unused_output,
    calling.unfrozen,
    calling.autocast,
    calling.vmap,
    calling.opcheck,
)

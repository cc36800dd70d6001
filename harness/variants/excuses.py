"""Why a function that fails a variant may still be sound. Only `as_excused` lets a failure through.

Each excuse belongs to an allowance, and gives its reason or None. A variant lists those that apply to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.judge.bounds import typical_size
from harness.judge.comparison import Comparison
from harness.judge.observing import Observation, observe
from harness.judge.task import Task
from harness.model import allowances
from harness.model.allowances import Allowance
from harness.model.call import Call
from harness.model.dtypes import FLOAT32_ROUNDOFF, Array, dtype_of, widen
from harness.model.finding import Finding
from harness.model.result import Outcome
from harness.oracles.op_log import OpLog
from harness.variants import arguments, indexing, ops_seen, sparsity, torch_contexts
from harness.variants.contract import example_contract
from harness.variants.dimensions import Resizer
from harness.variants.judging import is_sound, judge
from harness.variants.resizing import Group
from harness.variants.roles import USUAL_IGNORED_LABEL, roles_of
from harness.variants.validity import alike, ignores, is_valid, outputs_on

Rule = Callable[[Task, Finding], str | None]
# No other size of a call is likely to be this, or its double.
_PRIME = 61
_NUDGE = 2.0**-30
# The error is in roundoffs: a few of 1, times an input of a few dozen.
_SATURATING, _SATURATION_ERROR = ("sigmoid", "tanh", "erf"), 256


@dataclass
class Excuse:
    allowance: Allowance
    reason: Rule


def excuse(allowance: Allowance) -> Callable[[Rule], Excuse]:
    return lambda rule: Excuse(allowance, rule)


def excused(task: Task, outcome: Outcome, excuses: Sequence[Excuse]) -> Outcome:
    """The outcome, unless it is a failure to which one of the excuses applies."""
    for rule in excuses:
        if outcome.finding and rule.allowance and (why := rule.reason(task, outcome.finding)):
            return as_excused(outcome, rule.allowance, why)
    return outcome


def as_excused(outcome: Outcome, allowance: Allowance, why: str) -> Outcome:
    assert outcome.finding is not None
    message, variant = f"{allowance.name}: {why}: {outcome.headline}", outcome.finding.sample.variant
    return Outcome("skipped", message, excused={variant: message}, allowances=[allowance.name])


def _when(condition: object, why: str) -> str | None:
    return why if condition else None


@excuse(allowances.NO_ANSWER)
def NO_ANSWER(task: Task, finding: Finding) -> str | None:
    """For every input outside the example's contract."""
    return _when(
        finding.has_no_value(), "the example shows no such input, and the function has no value on it"
    )


@excuse(allowances.NO_ANSWER)
def INFINITE_ANYWAY(task: Task, finding: Finding) -> str | None:
    """Masking a label's own logit makes the loss infinite. The gradients still show how -inf is handled."""
    finite = (np.isfinite(mismatch.expected[mismatch.wrong]).any() for mismatch in finding.mismatches)
    if not finding.has_no_value() or any(finite) or _loses_a_logarithm_of_zero(task, finding):
        return None
    gradients = judge(Comparison(task, finding.sample), outputs=False)
    return _when(gradients.status == "passed", "the reference is infinite there")


def _loses_a_logarithm_of_zero(task: Task, finding: Finding) -> bool:
    """Among logarithms, -inf is an ordinary value."""
    negative = all((mismatch.expected[mismatch.wrong] < 0).all() for mismatch in finding.mismatches)
    names = ops_seen.of_the_reference(task, finding.sample.call)
    return negative and not names.isdisjoint(["logsumexp", "logaddexp", "logcumsumexp", "_logcumsumexp"])


@excuse(allowances.NAN_CONVENTION)
def DROPS_EVERY_NAN(task: Task, finding: Finding) -> str | None:
    """`where(x > 0, x, 0)` is a ReLU. This does not excuse a maximum along an axis, or `fmax`."""
    wrong, call = finding.mismatches, finding.sample.call
    if not (wrong and all(np.array_equal(m.wrong, np.isnan(m.expected)) for m in wrong)):
        return None
    reduces = all(m.wrong.shape != x.shape for m in wrong for x in call.arrays)
    on_purpose = not ops_seen.of_the_function(task, finding.sample).isdisjoint(["fmax", "fmin", "nan_to_num"])
    return _when(
        not ((reduces or on_purpose) and ops_seen.only_takes_extremes(task, call)),
        "the function drops NaN wherever it lies",
    )


@excuse(allowances.NAN_CONVENTION)
def ORDER_OF_NAN(task: Task, finding: Finding) -> str | None:
    selects = ops_seen.selects(task, finding.sample.call)
    return _when(selects, "the reference sorts its values, and NaN has no place among them")


@excuse(allowances.EMPTY_ROW)
def EMPTY_ROW(task: Task, finding: Finding) -> str | None:
    """A reference gives a row with nothing in it some value. That binds the function only if it was meant."""
    if finding.kind != "output":
        return None
    first = finding.mismatches[0]
    blank = not np.nan_to_num(first.actual[first.wrong]).any()
    arbitrary = np.ndim(first.expected) > 1 and first.expected[first.wrong].all()
    # PyTorch's own attention gives zeros, whether or not its caller has thought of it.
    by_default = getattr(task.oracle, "attends", False) and finding.has_no_value()
    why = "the two sides have other conventions for a row with nothing in it"
    return _when(blank and (arbitrary or by_default), why)


@excuse(allowances.EMPTY_ROW)
def SOME_EMPTY_ROWS(task: Task, finding: Finding) -> str | None:
    """Behind padding, a window may leave some queries no key. It cannot leave a whole sequence none."""
    wrong = [mismatch.wrong for mismatch in finding.mismatches[:1] if np.ndim(mismatch.wrong)]
    whole = any(mask.reshape(len(mask), -1).all(1).any() for mask in wrong)
    return None if whole else EMPTY_ROW.reason(task, finding)


@excuse(allowances.EMPTY_ROW)
def EMPTY_INNER_ROW(task: Task, finding: Finding) -> str | None:
    """Deep in a model, the convention changes all that follows. So both sides are given the same."""
    arrays = finding.sample.call.arrays
    is_additive = any(dtype_of(x).inexact and (widen(x).real <= indexing.MASKING).any() for x in arrays)
    if is_additive or not (finding.mismatches and torch_contexts.can_look_inside(task)):
        return None
    with torch_contexts.EmptyRowsAreZero() as mode:
        agrees = is_sound(Comparison(task, finding.sample))
    return _when(mode.met_one and agrees, "the two sides have other conventions for a query that sees no key")


@excuse(allowances.EMPTY_ROW)
def EMPTY_SUM(task: Task, finding: Finding) -> str | None:
    """A convolution over no channels is zero, and PyTorch gives an empty tensor for it."""
    call = finding.sample.call
    expected, seen = outputs_on(task, call), Observation(task, call)
    if seen.error or expected is None or any(y.size for y in expected) or any(y.any() for y in seen.outputs):
        return None
    ones = [x if x.size else np.zeros([size or 1 for size in x.shape], x.dtype) for x in call.arrays]
    usual = [y.shape for y in outputs_on(task, call.with_arrays(ones)) or ()]
    # An axis of 1 where the input is empty is a row that the function has made up.
    same = usual == [y.shape for y in seen.outputs] and all(
        size > 1 for shape, y in zip(usual, expected) for size, own in zip(shape, y.shape) if not own
    )
    return _when(same, "the reference drops an axis of its output where it sums over nothing")


@excuse(allowances.FIXED_SIZE)
def EQUAL_SIZES(task: Task, finding: Finding) -> str | None:
    """Self-attention takes the length from one tensor, and never reads the surplus of another."""
    call, why = finding.sample.call, "the function takes these sizes to be equal, as they are in the example"
    if not finding.mismatches:
        return why
    arrays = [array.copy() for array in call.arrays]
    shapes = [(now.shape, before.shape) for now, before in zip(arrays, task.call.arrays)]
    for array, (now, before) in zip(arrays, shapes):
        for axis in range(len(now)) if dtype_of(array).inexact else ():
            sizes = (a[axis] for a, b in shapes if len(a) == len(now) == len(b) and b[axis] == before[axis])
            np.moveaxis(array, axis, 0)[min(sizes, default=now[axis]) :] = np.nan
    seen = Observation(task, call.with_arrays(arrays))
    return _when(seen.error is None and not any(np.isnan(widen(y)).any() for y in seen.outputs), why)


@excuse(allowances.FIXED_SIZE)
def HALVED_AXIS(task: Task, finding: Finding) -> str | None:
    """An axis that the reference cuts in two, as for rotary pairs or preference pairs, must be even."""
    call = finding.sample.call
    sizes = {
        (at, axis): pair
        for at, (now, before) in enumerate(zip(call.arrays, task.call.arrays))
        for axis, pair in enumerate(zip(now.shape, before.shape))
    }
    for now, before in set(sizes.values()) if task.treatment.infers_contract else ():
        if now % 2 and not before % 2:
            group = Group(now, tuple(axis for axis, pair in sizes.items() if pair == (now, before)))
            forms = (replace(group, in_arguments=in_arguments) for in_arguments in (False, True))
            if any(_cuts_in_two(task, Resizer(task, call).at({form: 2 * _PRIME})) for form in forms):
                return "the reference cuts this axis in halves, so it must be even"
    return None


def _cuts_in_two(task: Task, call: Call | None) -> bool:
    with OpLog() as log:
        valid = is_valid(task, call)
    cuts = (entry for entry in log.entries if entry.name in ("slice", "split", "split_with_sizes"))
    return valid and any(
        (2 * _PRIME, _PRIME) in zip(cut.args[0].shape, part.shape) for cut in cuts for part in cut.results
    )


@excuse(allowances.FIXED_SIZE)
def FIXED_RANK(task: Task, finding: Finding) -> str | None:
    """A loss may count its rows by one axis. If its forward holds at another rank, so must its backward."""
    outputs = outputs_on(task, finding.sample.call) or ()
    reduces = finding.kind == "output" and all(
        outputs[wrong.position].size == 1 for wrong in finding.mismatches
    )
    return _when(reduces, "the function reduces over axes that are as in the example")


@excuse(allowances.FIXED_SIZE)
def EQUAL_SHAPES(task: Task, finding: Finding) -> str | None:
    """If its forward broadcasts, its backward must too."""
    why = "the function takes these shapes to be equal, as they are in the example"
    return _when(finding.kind != "gradient" and not finding.raised, why)


def components(size: int) -> Excuse:
    """For a short axis such as x, y, z, which fails at twice its size."""
    return Excuse(allowances.FIXED_SIZE, lambda *_: f"the function is written for a size of {size}")


@excuse(allowances.SHORT_ROWS)
def SHORT_ROWS(task: Task, finding: Finding) -> str | None:
    """The faults that only a very long axis shows are gross."""
    near = (mismatch.is_within(allowances.SHORT_ROWS.size) for mismatch in finding.mismatches)
    return _when(finding.mismatches and all(near), "it misses its bound only narrowly")


@excuse(allowances.SATURATED)
def SATURATED(task: Task, finding: Finding) -> str | None:
    """In a far tail, `y * (1 - y)` is the usual backward of a sigmoid, and zero."""
    sample = replace(finding.sample, cotangents=None) if finding.kind == "output" else finding.sample
    errors = (abs(mismatch.actual - mismatch.expected).max() for mismatch in finding.mismatches)
    slight = finding.mismatches and all(
        error <= _SATURATION_ERROR * min(task.call.roundoff, FLOAT32_ROUNDOFF) for error in errors
    )
    ops = " and ".join(sorted(ops_seen.of_the_function(task, sample).intersection(_SATURATING)))
    if slight and any(0 < typical_size([x]) < 1e-5 for x in sample.call.arrays):
        return "it is off by a rounding of 1, as `exp(x) - 1` is"
    return _when(ops and slight, f"its {ops} has rounded to the limit")


@excuse(allowances.UNIT_LENGTH)
def UNIT_LENGTH(task: Task, finding: Finding) -> str | None:
    """If its forward normalises the input, its backward must too."""
    why = "the function takes the input to be normalised, as it is in the example"
    return _when(finding.kind != "gradient", why)


@excuse(allowances.UNKNOWN_LABEL)
def UNKNOWN_LABEL(task: Task, finding: Finding) -> str | None:
    """If no op of the reference names the usual label, the function must show that it knows it."""
    sample, usual = finding.sample, USUAL_IGNORED_LABEL
    labels = [x.reshape(-1) for x in sample.call.arrays if x.dtype.kind == "i" and (x == usual).any()]
    named = any(usual in role.labels for role in roles_of(task).values())
    if named or not labels or usual in indexing.declared_labels(task.call) or finding.kind == "gradient":
        return None
    for gradient in observe(task, sample).gradients or ():
        if gradient is not None and gradient.ndim > 1:
            rows = widen(gradient).reshape(-1, gradient.shape[-1])
            if any(len(rows) == flat.size and not rows[flat == usual].any() for flat in labels):
                return None
    return f"the function does not seem to know {usual} as a label to ignore"


@excuse(allowances.UNREAD_INPUT)
def UNREAD_ARGUMENT(task: Task, finding: Finding) -> str | None:
    """An argument that the reference ignores, such as a tolerance, may make the function less exact."""
    call = finding.sample.call
    before, now = (arguments.plain_arguments(given, arguments.WITH_NONE) for given in (task.call, call))
    change = {path: value for path, value in now.items() if path in before and before[path] != value}
    ignored = (
        finding.kind == "output" and change and ignores(task, arguments.with_arguments(call, before), change)
    )
    return _when(ignored, "the reference ignores that argument")


@excuse(allowances.UNREAD_INPUT)
def UNREAD_INPUT(task: Task, finding: Finding) -> str | None:
    name = _is_like_the_example(task, finding) and task.once(_input_for_the_function_alone)
    return _when(name, f"the reference ignores {name}, so it could not be kept in step with the other inputs")


def _is_like_the_example(task: Task, finding: Finding) -> bool:
    return task.treatment.infers_contract and len(finding.sample.call.arrays) == len(task.call.arrays)


def _input_for_the_function_alone(task: Task) -> str | None:
    """Such as a schedule, or a statistic made from the other inputs."""
    call = task.call.with_wrt(())
    free = [at for at, x in enumerate(call.arrays) if at not in (*call.pinned, *task.call.wrt) and x.any()]
    if not (free and task.oracle.independent):
        return None
    # A small copy mostly shows that the reference reads an input.
    if (small := Resizer(task, call).cut_down()) is not call:
        free = [at for at, read in _reads(task, small, free).items() if not read]
    for at in (at for at, read in _reads(task, call, free).items() if read is False):
        whole, blanked = Observation(task, call), Observation(task, _blank(call, at))
        if blanked.error or not alike(blanked.outputs, whole.outputs, 0.01):
            return call.names[at]
    return None


def _reads(task: Task, call: Call, positions: Sequence[int]) -> dict[int, bool | None]:
    """Whether zeros in each of these inputs change the reference's outputs. None if it refuses them."""
    expected = outputs_on(task, call) if positions else None
    if expected is None:
        return dict.fromkeys(positions)
    found = {at: outputs_on(replace(task, assume=None), _blank(call, at)) for at in positions}
    return {
        at: None if outputs is None else not alike(outputs, expected, 1e-12) for at, outputs in found.items()
    }


def _blank(call: Call, at: int) -> Call:
    return call.with_array(at, np.zeros(call.arrays[at].shape, call.arrays[at].dtype))


@excuse(allowances.REPEATS)
def GRAPH_EDGES(task: Task, finding: Finding) -> str | None:
    """A graph that has no repeated edge or no self-loop may be meant to have none."""
    # Two rows of tokens or labels are a batch of 2.
    batched = any(
        name == "embedding" or name.startswith("nll_loss") for name in task.once(ops_seen.of_the_example)
    )
    if batched or not _is_like_the_example(task, finding):
        return None
    for before, after in zip(indexing.edges(task, task.call), indexing.edges(task, finding.sample.call)):
        if before is None or after is None or before.shape[1] < 4 or (after < 0).any():
            continue
        had, has = (np.unique(pairs, axis=1).shape[1] < pairs.shape[1] for pairs in (before, after))
        if has and not had:
            return "it repeats a pair of indices, as the example does not"
        if (after[0] == after[1]).any() and not (before[0] == before[1]).any():
            return "it pairs an index with itself, as the example does not"
    return None


@excuse(allowances.REPEATS)
def ORDER_OF_REPEATS(task: Task, finding: Finding) -> str | None:
    """As when the last write wins."""
    call, unassumed = finding.sample.call, replace(task, assume=None)

    def is_indifferent(given: Call, at: int) -> bool:
        size = given.arrays[at].shape[0]
        flipped = given.with_arrays([x[::-1].copy() if x.shape[:1] == (size,) else x for x in given.arrays])
        first, second = ([np.sort(y, None) for y in outputs_on(unassumed, c) or ()] for c in (given, flipped))
        return alike(first, second, 1e-9)

    for at in indexing.indices_in(example_contract(task), call):
        apart = np.arange(call.arrays[at].size).reshape(call.arrays[at].shape).astype(call.arrays[at].dtype)
        if is_indifferent(call.with_array(at, apart), at) and not is_indifferent(call, at):
            return "with repeats, the reference's answer depends on their order"
    return None


@excuse(allowances.TIE)
def ORDER_OF_TIES(task: Task, finding: Finding) -> str | None:
    """A top k may take the first or the last of equal elements, and all that it selects then differs."""
    call = finding.sample.call
    selects = finding.kind == "output" and ops_seen.selects(task, call)
    for step in (_NUDGE, -_NUDGE) if selects else ():
        nudged = [_tilted(widen(x), step) if dtype_of(x).inexact else x for x in call.arrays]
        outputs = outputs_on(task, call.with_arrays(nudged)) or ()
        others = [replace(wrong, expected=outputs[wrong.position]) for wrong in finding.mismatches if outputs]
        if others and all(replace(other, wrong=np.isfinite(other.expected)).is_within(2) for other in others):
            return "the function takes the first or the last of equal elements, and the reference another"
    return None


def _tilted(x: Array, step: float) -> Array:
    """Of equal elements, the later ones become slightly the greater, or with a negative step the smaller."""
    return np.asarray(x + step * np.maximum(abs(x), 1e-3) * np.linspace(0, 1, x.size).reshape(x.shape))


@excuse(allowances.STOCK_HALF_SUM)
def STOCK_HALF_SUM(task: Task, finding: Finding) -> str | None:
    """That is a fault, but not the user's: it fails only if their own example shows it."""
    sample, mode = finding.sample, torch_contexts.StockBackwardInFloat32()
    grown = any(now.size > before.size for now, before in zip(sample.call.arrays, task.call.arrays))
    suspect = (grown or sample.policy.resized) and any(dtype_of(x).half for x in sample.call.arrays)
    if not (suspect and finding.kind == "gradient" and torch_contexts.can_look_inside(task)):
        return None
    seen = observe(torch_contexts.inside(task, mode), sample)
    why = f"PyTorch's own {', '.join(sorted(mode.kernels))} sums in half precision"
    return _when(mode.kernels and is_sound(Comparison(task, sample, seen)), why)


@excuse(allowances.OWN_CONSTANTS)
def OTHER_CONSTANTS(task: Task, finding: Finding) -> str | None:
    """With no reference, the function in float64 stands for one. It cannot if its limits go by dtype."""
    if task.oracle.independent or not (finding.mismatches and torch_contexts.can_look_inside(task)):
        return None
    call, native, wide = finding.sample.call, OpLog(), OpLog()
    with wide:
        outputs_on(task, call)
    if not task.oracle.run_natively(call, native):
        return None
    own, widened = (
        {n for entry in log.entries for n in entry.args if type(n) is float} for log in (native, wide)
    )
    numbers = [n for n in own - widened if not np.isclose(n, list(widened), 1e-6, 0).any()]
    return _when(numbers, f"it uses {min(numbers, default=0):g} in {task.dtype}, and not in float64")


@excuse(allowances.AUTOCAST_CHOICE)
def AUTOCAST_CHOICE(task: Task, finding: Finding) -> str | None:
    few = all(np.mean(mismatch.wrong) < 0.5 for mismatch in finding.mismatches)
    return _when(few, "only a minority of elements differ")


@excuse(allowances.MODE_UNKNOWN)
def NO_EVAL_MODE(task: Task, finding: Finding) -> str | None:
    """In eval mode a module may return fewer outputs, and a plain function cannot say which."""
    has_mode = torch_contexts.modules_of(getattr(task.oracle, "fn", None))
    return _when(not (has_mode or finding.mismatches), "the reference has no eval mode")


@excuse(allowances.MODE_UNKNOWN)
def DETACHED_UPDATE(task: Task, finding: Finding) -> str | None:
    """A spectral norm takes the vectors that it has just updated for constants, and means to."""
    why = "with no reference for training mode, nothing says which gradient an updated buffer passes on"
    return _when(finding.kind == "gradient", why)


@excuse(allowances.MODE_UNKNOWN)
def NO_SUCH_GRADIENT(task: Task, finding: Finding) -> str | None:
    gives_one = any(mismatch.expected.any() for mismatch in finding.mismatches)
    return _when(not gives_one, "the reference gives no gradient for that")


@excuse(allowances.STORED_ZERO)
def STORED_ZERO(task: Task, finding: Finding) -> str | None:
    """A dense reference finds the pattern as `A.to_dense() != 0`, so it jumps and the function does not."""
    call = finding.sample.call
    if finding.kind != "output" or not (nearly := sparsity.without_zeros(call)):
        return None
    at_zero, beside = Observation(task, call), Comparison(task, replace(finding.sample, call=nearly))
    steady = alike(at_zero.outputs, beside.seen.outputs, 8 * call.roundoff)
    return _when(steady and is_sound(beside), "the reference takes a stored zero for no entry")

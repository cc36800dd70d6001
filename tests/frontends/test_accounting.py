"""What was asked for and not compared is unproved."""

import itertools

import pytest
import torch

from harness import UsageError, check
from tests.frontends.checking import NO_VARIANTS, doubled_gradient, fails, passes, unproved
from tests.zoo.entries import custom


def no_halves(x):
    if x.dtype == torch.float16:
        raise NotImplementedError("no float16")
    return x.sin()


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


@pytest.mark.parametrize(
    ("fn", "options", "words"),
    [
        (no_halves, {"dtypes": ["float32", "float16"]}, "float16 on cpu is unsupported"),
        (Once.apply, {"order": 2}, "second-order was asked for"),
        (Once.apply, {"checks": ["output", "forward-mode"], "skip": []}, "forward-mode was asked for"),
    ],
)
def test_a_refusal_of_what_was_asked_for(x, fn, options, words):
    assert unproved(words, fn, x, reference=torch.sin, **options).status == "inconclusive"
    with pytest.warns(UserWarning, match=words):
        assert passes(fn, x, reference=torch.sin, strict=False, **options).status == "passed"


def test_a_marked_input_that_nothing_depends_on_smoothly(x):
    passes(lambda x: x.argmax(), x, reference=torch.argmax)
    unproved(
        "only the outputs were checked", lambda x: x.argmax(), x.requires_grad_(), reference=torch.argmax
    )


@pytest.mark.parametrize(
    "kernel", [lambda x: x.detach().sin(), lambda x: torch.sin(x, out=torch.empty_like(x))]
)
def test_a_forward_only_kernel_is_told_how_to_say_so(x, kernel):
    fails(r'no backward.*skip=\["gradient"\]', kernel, x, reference=torch.sin)
    passes(kernel, x, reference=torch.sin, skip=["gradient", "shapes", "values"])
    fails("the output is wrong", kernel, x, reference=torch.cos, skip=["gradient"])


def scan_in_place(x, decay=0.5):
    state, outputs = torch.zeros_like(x[0]), torch.empty_like(x)
    for step, row in enumerate(x):
        outputs[step] = state.mul_(decay).addcmul_(row, row) * row
    return outputs


def scan(x):
    states = itertools.accumulate(x * x, lambda state, row: 0.5 * state + row)
    return torch.stack(list(states)) * x


def test_plain_code_whose_updates_break_autograd_is_forward_only(x):
    unproved("only the outputs were checked", scan_in_place, x, reference=scan, skip=["shapes"])
    fails("the output is wrong", lambda x: scan_in_place(x, 0.51), x, reference=scan)
    assert "finite differences" in passes(scan, x, reference=scan_in_place).notes[0]
    fails("gradient to x is wrong", lambda x: scan(doubled_gradient(x)), x, reference=scan_in_place)
    fails(r'skip=\["gradient"\]', scan_in_place, x.requires_grad_(), reference=scan)


def test_an_update_that_breaks_a_backward_of_the_functions_own_is_a_fault(x):
    def fn(x):
        y = Once.apply(x := x * 1)
        x.zero_()
        return y

    fails("modified by an inplace operation", fn, x, reference=torch.sin)


def test_an_output_with_a_backward_on_one_side_alone_is_named(x):
    both, first = (lambda x: (x.sin(), x.cos())), (lambda x: (x.sin(), x.cos().detach()))
    unproved("output 1 has a backward in the function and none in the reference", both, x, reference=first)
    fails("output 1 has no backward", first, x, reference=both)


def momentum(p, g, m):
    m = 0.9 * m + g
    return p - 0.1 * m, m


def stock_step(p, g, m):
    optimizer = torch.optim.SGD([p], lr=0.1, momentum=0.9)
    p.grad, optimizer.state[p]["momentum_buffer"] = g, m
    optimizer.step()


def step_with(decay):
    @torch.no_grad()
    def step(p, g, m):
        p.sub_(m.mul_(decay).add_(g), alpha=0.1)

    return step


@pytest.mark.parametrize("reference", [momentum, step_with(0.9)])
@pytest.mark.parametrize("step", [step_with(0.9), pytest.param(stock_step, marks=pytest.mark.slow)])
def test_an_optimizer_step_is_judged_by_its_updates(x, step, reference):
    inputs, options = (x, x.cos(), x.sin()), {"reference": reference, "mutates": ["p", "m"]}
    passes(step, *inputs, **options, skip=["shapes", "values"])
    fails("output 0 is p, after the call", step_with(0.99), *inputs, **options)


def test_what_both_sides_overwrite_needs_no_declaration(x):
    passes(step_with(0.9), x, x.cos(), x.sin(), reference=step_with(0.9))
    fails("output 0 is p, after the call", step_with(0.99), x, x.cos(), x.sin(), reference=step_with(0.9))


def test_a_step_on_a_parameter_gets_no_warning(x):
    passes(step_with(0.9), torch.nn.Parameter(x), x.cos(), x.sin(), reference=momentum, mutates=["p", "m"])


def test_a_step_that_reads_the_gradients_from_its_parameters(x):
    def descend(rate):
        return lambda parameters: [each.data.sub_(each.grad, alpha=rate) for each in parameters] and None

    def clip(limit):
        return lambda parameters: torch.nn.utils.clip_grad_value_(parameters, limit, foreach=False)

    parameters = [torch.nn.Parameter(x.clone()), torch.nn.Parameter(x[0].clone())]
    sum(each.sin().sum() for each in parameters).backward()
    for step, words in ((descend, r"is parameters\[0\], after"), (clip, r"parameters\[0\]\.grad, after")):
        passes(step(0.1), parameters, reference=step(0.1))
        fails(words, step(0.11), parameters, reference=step(0.1))
    assert parameters[0].equal(x) and parameters[0].grad.equal(x.cos())
    fails("gradient to input 0 is wrong", doubled_gradient, parameters[0], reference=torch.clone)


def test_a_function_that_returns_one_result_and_writes_another(x):
    def normalize(factor):
        return torch.no_grad()(lambda g: (norm := g.norm(), g.mul_(factor / norm))[0])

    options = {"reference": lambda g: (g.norm(), g / g.norm()), "mutates": ["g"]}
    unproved("only the outputs were checked", normalize(1), x, **options)
    fails("output 1 is g, after the call", normalize(1.01), x, **options)


def test_an_undeclared_write_is_told_how_to_declare_it(x):
    fails("writes into x. .* `mutates`", lambda x: x.relu_(), x, reference=torch.relu)
    with pytest.raises(UsageError, match="the reference returns no tensor"):
        check(step_with(0.9), x, x.cos(), x.sin(), reference=lambda p, g, m: None, mutates=["p"])


def test_a_loss_over_an_empty_batch_proves_nothing(x):
    wrong, right = (lambda x, w: 2 * (x @ w).sum()), (lambda x, w: (x @ w).sum())
    assert unproved("no elements", wrong, x[:0], x.T, reference=right).status == "inconclusive"
    passes(lambda past, x: torch.cat([past, x]), x[:0], x, reference=lambda past, x: x)


@pytest.mark.parametrize("error", [AssertionError, NotImplementedError])
def test_a_backward_may_refuse_a_strided_input_but_no_cotangent(x, error):
    def dense(tensor):
        if not tensor.is_contiguous():
            raise error
        return tensor

    options = {"reference": torch.sin, "checks": ["gradient", "layout"]}
    fails(
        "backward raised .* the cotangent",
        custom(torch.sin, lambda g, x: dense(g) * x.cos()),
        x,
        skip=[],
        **options,
    )
    result = passes(custom(torch.sin, lambda g, x: g * dense(x).cos()), x, skip=[], **options)
    assert result.checks["layout"].refused


def test_an_update_that_rebinds_an_entry_of_a_dict(x):
    def step(decay):
        return lambda state, g: state.update(m=decay * state["m"] + g)

    options = {"reference": step(0.9), "mutates": ["state"]}
    passes(step(0.9), {"m": x}, x.cos(), **options)
    fails(r"is state\['m'\], after the call", step(0.8), {"m": x}, x.cos(), **options)


def test_eight_bit_floats_take_no_gradient_unless_marked(x):
    def product(a, b, scale):
        return a.float() @ b.float().T * scale

    inputs = x.to(torch.float8_e4m3fn), x.cos().to(torch.float8_e4m3fn), torch.tensor(0.5)
    assert passes(lambda *each: product(*each), *inputs, reference=product).dtype == "float32"
    passes(torch.no_grad()(product), *inputs, reference=product)


def test_assume_keeps_variants_inside_the_contract(x):
    def root(x):
        return torch.where(x > 0.01, x, 1.0).sqrt()

    options = {"reference": torch.sqrt, "skip": ["shapes", "layout", "state"]}
    fails("is wrong", root, x.abs() + 1, **options)
    passes(root, x.abs() + 1, assume=lambda x: x > 0.01, **options)


@pytest.mark.parametrize(
    ("assume", "words"),
    [
        (lambda x: (x > 0).all(), "example itself does not satisfy"),
        (lambda x, y: True, "assume fails on the example: TypeError"),
        (lambda x: None, "returned None"),
        (3, "must be a function"),
    ],
)
def test_a_bad_assumption_is_named(x, assume, words):
    with pytest.raises(UsageError, match=words):
        check(torch.sin, x, assume=assume, skip=NO_VARIANTS)

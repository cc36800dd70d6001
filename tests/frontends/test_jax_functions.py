"""`harness.check` on JAX functions."""

import dataclasses
import os
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch

import harness
from tests.extras import require
from tests.pages import DOCS, blocks
from tests.verdicts import raises_failure

jax = require("jax")
jnp, lax = jax.numpy, jax.lax
# Each new shape is compiled, so most tests keep to the example's.
EXAMPLE = ("output", "gradient")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def normal(*shape, dtype="float32", seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def failure(*args, **options):
    with raises_failure() as raised:
        harness.check(*args, **options)
    return raised.value.result


def with_rule(body, rule, forward=None):
    """A custom_vjp whose backward is `rule(cotangent, *inputs)`."""
    fn = jax.custom_vjp(body)
    fn.defvjp(lambda *inputs: ((forward or body)(*inputs), inputs), lambda inputs, g: rule(g, *inputs))
    return fn


def plain_norm(x, w):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w


def fused_norm(share=1.0):
    """It computes in float32. A `share` other than 1 spoils the term that comes from the mean."""

    def body(x, w):
        return plain_norm(x.astype("float32"), w.astype("float32")).astype(x.dtype)

    def rule(*operands):
        g, x, w = (each.astype("float32") for each in operands)
        r = lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        dx = r * (g * w - share * x * r * r * jnp.mean(g * w * x, -1, keepdims=True))
        return dx.astype(operands[1].dtype), (g * x * r).sum(0).astype(operands[2].dtype)

    return with_rule(body, rule)


def sine(factor=1.0):
    return with_rule(lambda x: jnp.sin(x), lambda g, x: (factor * g * jnp.cos(x),))


@pytest.mark.parametrize("reference", [plain_norm, None])
@pytest.mark.parametrize(("dtype", "share"), [("float32", 0.99), ("bfloat16", 0.0)])
def test_a_custom_vjp_is_one_call(reference, dtype, share):
    example = normal(6, 32, dtype=dtype), normal(32, dtype=dtype)
    result = harness.check(fused_norm(), *example, reference=reference, checks=EXAMPLE)
    assert (result.status, result.backend, result.dtype) == ("passed", "jax", dtype)
    wrong = failure(fused_norm(share), *example, reference=reference, checks=EXAMPLE, budget=0)
    assert "the gradient to x" in wrong.message


@pytest.mark.parametrize("reference", ["sin", np.sin])
def test_the_reference_may_be_a_catalogue_op_or_numpy(reference):
    assert harness.check(sine(), normal(9), reference=reference, checks=EXAMPLE).status == "passed"
    assert "gradient" in failure(sine(1.01), normal(9), reference=reference, checks=EXAMPLE, budget=0).message


def test_the_body_is_judged_although_differentiation_bypasses_it():
    fn = with_rule(lambda x: jnp.cos(x), lambda g, x: (g * jnp.cos(x),), forward=jnp.sin)
    assert "not differentiated" in failure(fn, normal(5), reference=jnp.sin, checks=EXAMPLE, budget=0).message


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_constants_that_jax_rounds_are_no_fault_of_the_gradient(dtype):
    def cube(slope):
        return with_rule(lambda x: 0.1 * x**3, lambda g, x: (slope * x * x * g,))

    x, options = normal(5, dtype=dtype), {"checks": EXAMPLE, "budget": 0}
    for reference in (lambda x: 0.1 * np.asarray(x) ** 3, None):
        harness.check(cube(0.3), x, reference=reference, **options)
    wrong = 0.30002 if dtype == "float32" else 0.36
    assert "gradient to x" in failure(cube(wrong), x, **options).message


@pytest.mark.slow
def test_a_third_derivative_is_judged_and_one_gradient_can_be_waived(monkeypatch):
    monkeypatch.setattr("harness.failures.reruns.Reruns.spent", True)

    def sine(cosine):
        fn = jax.custom_jvp(lambda x: jnp.sin(x))
        fn.defjvps(lambda t, y, x: t * cosine(x))
        return fn

    cosine = jax.custom_jvp(lambda x: jnp.cos(x))
    cosine.defjvps(lambda t, y, x: -t * lax.stop_gradient(jnp.sin(x)))
    options = {"reference": jnp.sin, "checks": EXAMPLE, "order": 3}
    assert harness.check(sine(jnp.cos), normal(1), **options).checks["higher-order"].status == "passed"
    assert "derivative of order 3" in failure(sine(cosine), normal(1), **options).message
    result = failure(lambda x, w: sine(jnp.exp)(x) * w, normal(1), normal(1), checks=EXAMPLE)
    assert 'waive only that with skip=["gradient to x"]' in result.message


def test_a_custom_jvp_is_judged_in_both_modes_and_to_second_order():
    def exp(slope):
        fn = jax.custom_jvp(lambda x: jnp.exp(x))
        fn.defjvps(lambda t, y, x: t * slope(y))
        return fn

    options = {"reference": jnp.exp, "checks": (*EXAMPLE, "forward-mode"), "order": 2, "budget": 0}
    result = harness.check(exp(lambda y: y), normal(5), **options)
    assert {result.checks[name].status for name in ("forward-mode", "second-order")} == {"passed"}
    assert "second derivative" in failure(exp(lax.stop_gradient), normal(5), **options).message


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: jax.Array
    bias: jax.Array


def test_pytrees_and_random_keys_are_arguments():
    def model(activation, params, x, key):
        kept = jax.random.bernoulli(key, 0.8, x.shape)
        return {"y": (x * kept) @ params["layer"].weight + activation(params["layer"].bias)}

    example = {"layer": Layer(normal(4, 3), normal(3))}, normal(2, 4), jax.random.key(0)
    options = {"reference": partial(model, jnp.sin), "checks": EXAMPLE, "budget": 0}
    assert harness.check(partial(model, sine()), *example, **options).status == "passed"
    assert "params['layer'].bias" in failure(partial(model, sine(2)), *example, **options).message


def test_a_failure_is_saved_and_replayed(tmp_path):
    saved = failure(sine(2), normal(3), reference=jnp.sin, checks=EXAMPLE, error_dir=tmp_path).saved
    with raises_failure():
        harness.replay(saved, sine(2), reference=jnp.sin)
    assert harness.replay(saved, sine(), reference=jnp.sin).status == "passed"


def test_dtypes_are_repeated_and_the_configuration_is_left_alone():
    before = dict(jax.config.values)
    narrow = lambda x: jnp.sin(x.astype("float32")).astype(x.dtype)  # noqa: E731
    options = {"reference": jnp.sin, "checks": EXAMPLE, "budget": 0}
    assert harness.check(narrow, normal(5), dtypes=[jnp.float16, "float32"], **options).status == "passed"
    assert failure(narrow, normal(5), dtypes=["float32", jnp.float64], **options).dtype == "float64"
    assert dict(jax.config.values) == before


def test_a_function_that_looks_at_values_runs_eagerly():
    def branching(sin):
        return lambda x: sin(x) if x[0] > -100 else x

    assert harness.check(branching(sine()), normal(5), checks=["gradient"]).status == "passed"
    failure(branching(sine(2)), normal(5), checks=["gradient"], budget=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mutates": [0]}, "cannot overwrite"),
        ({"devices": ["tpu:7"]}, "device tpu:7 cannot be used"),
        ({"dtypes": [torch.float16]}, "not a dtype of JAX's"),
        ({"assume": lambda x: x.size == 1}, "does not satisfy assume"),
        ({"reference": lambda x, y: x}, "the reference fails on the example"),
    ],
)
def test_bad_input_is_refused(options, words):
    with pytest.raises(harness.UsageError, match=words):
        harness.check(jnp.sin, normal(3), **options)


def test_a_call_inside_jit_is_refused():
    with pytest.raises(harness.UsageError, match="is being traced"):
        jax.jit(lambda x: harness.check(jnp.sin, x))(normal(3))


def test_torch_is_still_torch_once_jax_is_imported():
    result = harness.check(lambda parts: parts[1].sin(), {1: torch.ones(2), "a": 0}, checks=EXAMPLE)
    assert (result.status, result.backend) == ("passed", "torch")


def blocked_sum(x):
    """Its backward forgets what lies beyond the last whole block of 32."""
    whole = x.shape[-1] if x.shape[-1] < 32 else x.shape[-1] // 32 * 32
    return with_rule(lambda x: x.sum(-1), lambda g, x: (g[:, None] * (jnp.arange(x.shape[-1]) < whole),))(x)


@pytest.mark.slow
def test_variants_find_what_the_example_hides_and_keep_to_assume():
    options = {"reference": lambda x: x.sum(-1)}
    assert failure(blocked_sum, normal(2, 64), **options).checks["shapes"].status == "failed"
    aligned = harness.check(blocked_sum, normal(2, 64), assume=lambda x: x.shape[-1] % 32 == 0, **options)
    assert aligned.status == "passed"
    unstable = lambda x: jnp.log(jnp.exp(x).sum(-1))  # noqa: E731
    assert (
        failure(unstable, normal(2, 8), reference=partial(jax.nn.logsumexp, axis=-1)).checks["values"].message
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_kernel_passes_every_variant(dtype):
    example = normal(6, 32, dtype=dtype), normal(32, dtype=dtype)
    result = harness.check(fused_norm(), *example, reference=plain_norm)
    assert {result.checks[name].status for name in ("values", "shapes", "state")} == {"passed"}


def recurrence(x):
    return lax.scan(lambda h, row: (jnp.tanh(0.9 * h + row),) * 2, jnp.zeros_like(x[0]), x)[1]


# Between them they use every kind of equation: in NumPy, by JAX, calls and control flow.
REFERENCES = {
    "attention": lambda x: jax.nn.softmax(jnp.where(jnp.tri(6, dtype=bool), x @ x.T, -jnp.inf)) @ x,
    "scan": recurrence,
    "cond": lambda x: lax.cond(x.sum() > 100, jnp.cos, jax.checkpoint(jax.nn.gelu), x),
    "convolution": lambda x: lax.conv(x[None, None], x[None, None, :2, :3], (1, 2), "SAME"),
    "pooling": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID"),
    "indexing": lambda x: x.at[jnp.array([0, 0, 2])].add(x[jnp.array([5, 1, 1])]),
    "sorting": lambda x: (jnp.sort(x), lax.top_k(x, 2)[0], jnp.cumsum(x[::-1], 0)),
    "padding": lambda x: lax.pad(jnp.concatenate(jnp.split(x, 2)[::-1]), 1.0, [(1, -1, 1), (0, 2, 0)]),
    "solve": lambda x: jnp.linalg.solve(x @ x.T + 6 * jnp.eye(6), x),
    "fourier": lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCES)
def test_a_references_jaxpr_gives_a_tight_and_fair_bound(name):
    plain, x = REFERENCES[name], normal(6, 8)
    assert harness.check(jax.jit(plain), x, reference=plain, checks=EXAMPLE).status == "passed"
    skewed = with_rule(lambda x: x, lambda g, x: (1.003 * g,))
    wrong = failure(lambda x: plain(skewed(x)), x, reference=plain, checks=EXAMPLE, budget=0)
    assert (wrong.checks["output"].status, wrong.checks["gradient"].status) == ("passed", "failed")


@pytest.mark.slow
@pytest.mark.parametrize("reference", [jnp.sin, None])
def test_a_pallas_kernel_is_judged(reference):
    pallas = require("jax.experimental.pallas")

    def launch(function, *operands):
        def kernel(*refs):
            refs[-1][...] = function(*(each[...] for each in refs[:-1]))

        shape = jax.ShapeDtypeStruct(operands[0].shape, operands[0].dtype)
        return pallas.pallas_call(kernel, shape, interpret=True)(*operands)

    def kernel(slope):
        return with_rule(lambda x: launch(jnp.sin, x), lambda g, x: (g * launch(slope, x),))

    options = {"reference": reference, "checks": ["gradient"], "budget": 0}
    assert harness.check(kernel(jnp.cos), normal(8), **options).status == "passed"
    failure(kernel(lambda x: 1.1 * jnp.cos(x)), normal(8), **options)


@pytest.mark.slow
def test_another_process_has_the_callers_x64_and_leaves_the_gpu_unclaimed(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)

    def fn(x):
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        return jnp.sin(x)

    with jax.enable_x64(True):
        result = harness.check(fn, normal(3, dtype="float64"), reference="sin", checks=EXAMPLE, isolate=True)
    assert (result.status, result.dtype) == ("passed", "float64")


@pytest.mark.slow
def test_the_example_in_the_docs_passes():
    names = {}
    exec(blocks(DOCS / "jax.md")[0], names)
    assert names["result"].status == "passed"


def test_outputs_are_matched_by_name():
    pair, swapped = namedtuple("Pair", "sin cos"), namedtuple("Swapped", "cos sin")
    x, options = normal(6, 8), {"reference": lambda x: pair(jnp.sin(x), jnp.cos(x)), "checks": EXAMPLE}
    harness.check(lambda x: swapped(jnp.cos(x), jnp.sin(x)), x, **options)
    failure(lambda x: swapped(jnp.sin(x), jnp.cos(x)), x, **options)
    failure(lambda x: {"a": x, "c": -x}, x, reference=lambda x: {"a": x, "b": -x}, checks=EXAMPLE)

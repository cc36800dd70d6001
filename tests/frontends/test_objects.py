"""Tensors inside dataclasses, caches and subclasses, as inputs and as outputs."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import harness
from harness.failures import store
from tests.frontends.checking import doubled_gradient, fails, passes, unproved
from tests.verdicts import raises_failure

FIXTURE = Path(__file__).parents[1] / "fixtures" / "failure_format_2.pt"


@dataclass(frozen=True, slots=True)
class Batch:
    x: torch.Tensor
    scale: float = 2.0


class Cache:
    def __init__(self, *keys):
        self.layers, self.owner = [SimpleNamespace(keys=each) for each in keys], self

    def update(self, x):
        if not self.layers:
            self.layers.append(SimpleNamespace(keys=x[:0]))
        self.layers[0].keys = torch.cat([self.layers[0].keys, x])
        return self.layers[0].keys


def scaled(inner):
    return lambda batch: inner(batch.x) * batch.scale


def attending(stored):
    def attend(x, cache):
        total = cache.update(x).sum(0)
        cache.layers[0].keys = stored(cache.layers[0].keys)
        return total

    return attend


def test_tensors_in_a_dataclass_are_checked_and_varied(x):
    def dense_only(x):
        return x.as_strided(x.shape, x.contiguous().stride())

    reference = scaled(torch.clone)
    passes(scaled(torch.clone), Batch(x), reference=reference, skip=["shapes"])
    fails(r"the gradient to batch\.x is wrong", scaled(doubled_gradient), Batch(x), reference=reference)
    fails(
        r"batch\.x transposed", scaled(dense_only), Batch(x), reference=reference, skip=["shapes", "values"]
    )


def test_tensors_in_an_output_object_are_compared(x):
    options = {"reference": lambda x: (x.sin(), Cache(x.cos()))}
    passes(lambda x: (x.sin(), Cache(x.cos())), x, **options)
    fails("output 1 is wrong", lambda x: (x.sin(), Cache(x.cos() + 0.01)), x, **options)


@pytest.mark.parametrize("filled", [False, True])
def test_each_call_gets_its_own_cache_and_what_it_stores_is_compared(x, filled):
    cache, reference = Cache(*[x.cos()] * filled), attending(torch.clone)
    passes(attending(torch.clone), x, cache, reference=reference, skip=["shapes", "values"])
    assert [len(each.keys) for each in cache.layers] == [4] * filled
    fails(r"layers\[0\]\.keys, after the call", attending(torch.neg), x, cache, reference=reference)


def test_a_cache_that_is_written_in_place(x):
    def writing(row):
        def write(x, cache):
            cache.layers[0].keys[row] = x[0]
            return x.sin()

        return write

    cache = Cache(torch.zeros(3, 8))
    passes(writing(1), x, cache, reference=writing(1), skip=["shapes", "values"])
    fails("output 1 is wrong", writing(2), x, cache, reference=writing(1))
    assert not cache.layers[0].keys.any()


def test_an_update_that_the_reference_does_not_make_is_named(x):
    unproved("not compared", attending(torch.clone), x, Cache(), reference=lambda x, cache: x.sum(0))


def test_a_tensor_that_is_an_attribute_of_another_is_state(x):
    def accumulating(factor):
        def step(weight, g):
            weight.main_grad.add_(g.detach(), alpha=factor)
            return weight * g

        return step

    x.main_grad = torch.zeros_like(x)
    passes(accumulating(1), x, x.cos(), reference=accumulating(1))
    fails("main_grad", accumulating(2), x, x.cos(), reference=accumulating(1))
    assert not x.main_grad.any()


class Rerouted(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 1.01 if func is torch.sin else result


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Wrapper(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda each: each.inner, args), **kwargs or {})
        return tree_map_only(
            torch.Tensor, cls, result * 1.01 if func is torch.ops.aten.sin.default else result
        )


@pytest.mark.parametrize("wrap", [lambda x: x.as_subclass(Rerouted), Wrapper])
def test_a_tensor_subclass_reaches_the_function(x, wrap):
    passes(lambda x: torch.tanh(x), wrap(x), reference=torch.tanh, skip=["shapes", "values"])
    fails(
        "the output is wrong", lambda x: torch.sin(x), wrap(x), reference=lambda x: (x - torch.pi / 2).cos()
    )
    fails("the gradient to x is wrong", lambda x: doubled_gradient(x).tanh(), wrap(x), reference=torch.tanh)


@pytest.mark.slow
@pytest.mark.parametrize("marked", [False, True])
def test_a_jagged_nested_tensor_takes_a_gradient(x, marked):
    rows = torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged, requires_grad=marked)
    options = {"reference": lambda rows: rows.values().sin()}
    assert passes(lambda rows: rows.sin().values(), rows, **options).checks["gradient"].status == "passed"
    fails(
        "the gradient to rows is wrong", lambda rows: doubled_gradient(rows.values()).sin(), rows, **options
    )
    fails(
        "the gradient to rows is wrong",
        lambda rows: rows * 2 - rows.detach(),
        rows,
        reference=lambda rows: rows * 1,
    )
    passes(lambda rows: rows.sin(), rows, reference=torch.sin, skip=[])


def test_a_wrapper_of_several_tensors_that_requires_grad_is_named(x):
    def first(pair, x):
        return pair.a * x

    pair = TwoTensor(x.sin(), x.cos(), requires_grad=True)
    unproved("not compared: the gradient to pair", lambda pair, x: x * pair.a, pair, x, reference=first)


def test_a_failure_with_objects_is_saved_and_replayed(x, tmp_path):
    def fn(inner):
        return lambda batch, cache, y: cache.update(inner(batch.x)).sum(0) * batch.scale + y

    inputs = Batch(x), Cache(x.cos()), x[0].as_subclass(Rerouted)
    path = fails("is wrong", fn(doubled_gradient), *inputs, error_dir=tmp_path).saved
    for saved in (path, FIXTURE):
        with raises_failure(match=r"batch\.x is wrong"):
            harness.replay(saved, fn(doubled_gradient))
        assert harness.replay(saved, fn(torch.clone)).status == "passed"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("nowhere:Batch", "import or define"),
        ("subprocess:Popen", "not mere data"),
        ("functools:partial", "not mere data"),
    ],
)
def test_a_saved_object_is_only_ever_data(tmp_path, name, words):
    record = store.read(FIXTURE)
    record["arguments"]["args"][0]["value"][1][0]["class"] = name
    torch.save(record, tmp_path / "changed.pt")
    with pytest.raises(harness.UsageError, match=words):
        harness.replay(tmp_path / "changed.pt", torch.sin)

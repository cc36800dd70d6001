"""Nested tensors as inputs, state and outputs."""

import pytest
import torch
from torch.nn.functional import gelu
from torch.nn.utils.rnn import pad_sequence

import harness
from harness.adapters.torch.recipes import Wrapped
from tests.frontends.checking import doubled_gradient, fails, passes
from tests.verdicts import raises_failure

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
# The first jagged tensor imports the compiler.
LAYOUTS = [torch.strided, pytest.param(torch.jagged, marks=pytest.mark.slow)]


@pytest.fixture(params=LAYOUTS, ids=str)
def rows(request, x):
    return torch.nested.nested_tensor([torch.randn(n, 4) for n in (3, 5, 2)], layout=request.param)


def each(fn):
    return lambda rows: [fn(part) for part in rows.unbind()]


def nested(fn, layout=torch.strided):
    return lambda rows: torch.nested.as_nested_tensor(each(fn)(rows), layout=layout)


def test_the_reference_may_give_a_nested_tensor_or_a_list_or_be_absent(rows):
    for reference in (each(gelu), nested(gelu), None):
        passes(lambda rows: gelu(rows), rows, reference=reference)
        wrong = nested(lambda part: gelu(doubled_gradient(part)), rows.layout)
        fails("the gradient to rows is wrong", wrong, rows, reference=reference)


def test_the_lengths_of_an_output_are_compared(rows):
    def redivided(rows):
        return torch.nested.as_nested_tensor(list(torch.cat(rows.unbind()).split([4, 4, 2])))

    fails("output 1 is wrong", redivided, rows, reference=each(torch.clone))


def test_two_inputs_keep_one_ragged_axis_and_their_longest_length(rows):
    def padded(a, b):
        return pad_sequence([p * q for p, q in zip(a.unbind(), b.unbind())], batch_first=True)

    passes(lambda a, b: torch.nested.to_padded_tensor(a * b, 0.0), rows, rows * 2, reference=padded)


def test_a_module_may_hold_nested_tensors(rows, x):
    class Scaled(torch.nn.Module):
        def __init__(self, through):
            super().__init__()
            self.table, self.weight = torch.nn.Buffer(rows.clone()), torch.nn.Parameter(rows.clone())
            self.through = through

        def forward(self, x):
            return self.through(torch.cat((self.table * self.weight).unbind())) @ x

    passes(Scaled(torch.clone), x, reference=Scaled(torch.positive))
    fails("the gradient to weight is wrong", Scaled(doubled_gradient), x, reference=Scaled(torch.positive))


def test_components_may_differ_along_several_axes(x):
    rows = torch.nested.nested_tensor([x[:2, :3], x])
    passes(lambda rows: rows * 2, rows, reference=each(lambda part: part + part))
    fails("is wrong", nested(lambda part: part.T.reshape(part.shape)), rows, reference=each(torch.clone))


@pytest.mark.slow
def test_other_lengths_are_tried_and_a_failure_is_replayed(rows, tmp_path):
    length = int(rows.layout == torch.jagged)

    def totals(fn):
        return lambda rows: torch.stack(each(fn)(rows))

    sound, reference = totals(lambda part: part.flip(0).sum(0)), totals(lambda part: part.sum(0))
    wrong = totals(lambda part: part.sum(0) + (len(part) == length))
    checks = ["output", "gradient", "values"]
    fails(f"of length {length}", wrong, rows, reference=reference, checks=checks, skip=[], error_dir=tmp_path)
    [path] = tmp_path.rglob("*.pt")
    with raises_failure():
        harness.replay(path, wrong, reference=reference)
    assert harness.replay(path, sound, reference=reference).status == "passed"


@pytest.mark.slow
def test_a_stock_layer_passes_every_variant(rows):
    harness.check(torch.nn.Linear(4, 3), rows)


@pytest.mark.slow
def test_a_jagged_tensor_is_still_made_from_its_older_stored_form(x):
    rows = torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)
    inner = {"_values": rows.values(), "_offsets": rows.offsets()}
    made = Wrapped(type(rows), inner, {"ragged_idx": 1}, ((), ())).made()
    assert torch.equal(made.unbind()[1], x[1:])

"""Pairs of indices that overflow 32 bits, found from a small example."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch

import harness
from harness.checks import shapes
from harness.oracles.op_log import OpLog
from tests.verdicts import raises_failure, unexplained

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
OTHERS = [name for name in shapes.VARIANTS if name != "large-indices"]
ROWS, COLUMNS = torch.tensor([[0, 0, 1, 2, 3, 3, 4, 5, 5], [1, 4, 2, 0, 1, 5, 2, 0, 3]])
VALUES, X, TABLE = torch.linspace(-1, 2, 9), torch.arange(48.0).view(6, 8).sin(), torch.arange(97.0).cos()
MATRIX = torch.sparse_coo_tensor(
    torch.stack([ROWS, COLUMNS]), VALUES, (6, 6), check_invariants=True
).coalesce()
PLAIN = ROWS, COLUMNS, VALUES, X


def check(fn, *inputs, **options):
    skip = [*OTHERS, "layout", "state", "modes", "values", "forward-mode"]
    return harness.check(fn, *inputs, skip=skip, **options).checks["shapes"]


def product(rows, columns, values, x):
    return torch.zeros_like(x).index_add(0, rows, values[:, None] * x[columns])


def keyed(dtype, rows, columns, values, x):
    keys = rows.to(dtype) * len(x) + columns.to(dtype)
    return product((keys // len(x)).long() % len(x), (keys % len(x)).long(), values, x)


def matrix(rows, columns, values, n):
    return values.new_zeros(n, n).index_put((rows, columns), values, accumulate=True)


def densely(rows, columns, values, x):
    return matrix(rows, columns, values, len(x)) @ x


def merged(dtype, rows, columns, values, n):
    keys, places = (rows.to(dtype) * n + columns.to(dtype)).unique(return_inverse=True)
    return values.new_zeros(len(keys)).index_add(0, places, values)[places]


def transposed(dtype, A):
    (rows, columns), n = A.indices().to(dtype), len(A)
    keys = columns * n + rows
    return torch.sparse_coo_tensor(torch.stack([keys // n, keys % n]), A.values(), A.shape[::-1])


def bigrams(dtype, ids, table):
    return table[((ids[:-1].to(dtype) * 50_021 + ids[1:].to(dtype)) % len(table)).long()]


# The function, given the dtype of its keys; its reference; and its inputs.
FORMS = {
    "a sparse tensor": (
        lambda dtype, A, x: keyed(dtype, *A.indices(), A.values(), x),
        lambda A, x: A.to_dense() @ x,
        (MATRIX, X),
    ),
    "a dense reference": (keyed, densely, PLAIN),
    "no reference": (keyed, None, PLAIN),
    "a copy that is cut down": (
        lambda dtype, A, x: keyed(dtype, *A.indices(), A.values(), x),
        lambda A, x: A.to_dense() @ x,
        (torch.arange(10_000.0).view(100, 100).sin().sub(0.99).relu().to_sparse(), X.repeat(17, 8)[:100]),
    ),
    "edges": (
        lambda dtype, edges, x: keyed(dtype, *edges, torch.ones_like(edges[0]), x),
        lambda edges, x: torch.zeros_like(x).index_add(0, edges[0], x[edges[1]]),
        (MATRIX.indices(), X),
    ),
    "offsets": (
        lambda dtype, offsets, *rest: keyed(dtype, torch.repeat_interleave(offsets.diff()), *rest),
        lambda *csr: torch.sparse_csr_tensor(*csr[:3], (len(csr[3]),) * 2).to_dense() @ csr[3],
        (torch.tensor([0, 2, 3, 4, 6, 7, 9]), *PLAIN[1:]),
    ),
    "colliding keys": (merged, lambda r, c, v, n: matrix(r, c, v, n)[r, c], (*PLAIN[:3], 6)),
    "keys as the result": (
        lambda dtype, rows, columns, n: (rows.to(dtype) * n + columns.to(dtype)).long(),
        lambda rows, columns, n: columns + n * rows,
        (ROWS, COLUMNS, 6),
    ),
    "a vocabulary": (merged, partial(merged, torch.long), (*PLAIN[:3], 40_000)),
    "a sparse result": (transposed, lambda A: A.to_dense().T, (MATRIX,)),
    "a hash": (
        bigrams,
        lambda ids, table: table[(ids[1:] + ids[:-1] * 50_021) % len(table)],
        (COLUMNS, TABLE),
    ),
}


@pytest.mark.parametrize(
    "form", [pytest.param(f, marks=[pytest.mark.slow] * (at > 1)) for at, f in enumerate(FORMS)]
)
def test_an_overflow_is_found_and_64_bits_pass(form, verdicts_only):
    fn, reference, inputs = FORMS[form]
    with raises_failure('variant "large-indices"'):
        check(partial(fn, torch.int32), *inputs, reference=reference)
    assert check(partial(fn, torch.int64), *inputs, reference=reference).status == "passed"


@pytest.mark.slow
def test_a_key_that_points_nowhere_fails_and_a_limit_that_is_enforced_does_not(verdicts_only):
    def raising(rows, columns, values, x):
        return product(((rows.int() * len(x) + columns.int()) // len(x)).long(), columns, values, x)

    def guarded(rows, columns, values, x):
        if len(x) ** 2 >= 2**31:
            raise ValueError("too many rows")
        return raising(rows, columns, values, x)

    def from_a_table(rows, columns, values, x):
        return product(torch.arange(2048)[rows], columns, values, x)

    with raises_failure("the forward raised"):
        check(raising, *PLAIN, reference=densely)
    assert check(guarded, *PLAIN, reference=densely).refused
    assert check(from_a_table, *PLAIN, reference=densely).refused
    assert check(raising, *PLAIN, reference=densely, assume=lambda *a: len(a[3]) < 46_000).not_checked


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_a_reference_that_densifies_is_never_run_at_that_size(library):
    sizes = []

    def reference(rows, columns, values, x):
        sizes.append(len(x))
        assert len(x) < 5000
        if library == "torch":
            return densely(rows, columns, values, x) / len(x)
        dense = np.zeros((len(x), len(x)))
        np.add.at(dense, (rows.numpy(), columns.numpy()), values.numpy())
        return torch.from_numpy(dense @ x.numpy() / len(x)).to(x.dtype)

    # The division makes the results depend on the size, so the example's own cannot stand in.
    outcome = check(lambda *inputs: product(*inputs) / len(inputs[3]), *PLAIN, reference=reference)
    assert max(sizes) == 1024 and "large-indices" in outcome.not_checked
    assert not tracemalloc.is_tracing()


def test_without_pairs_of_indices_the_function_is_not_run_again():
    def ops(*skip):
        skip = [*OTHERS, *skip, "layout", "state", "modes", "values", "forward-mode"]
        with OpLog() as log:
            harness.check(torch.sin, X, skip=skip)
        return len(log.entries)

    assert ops() == ops("large-indices")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["a dense reference", "a hash"])
def test_the_failure_is_replayed(form, tmp_path):
    fn, reference, inputs = FORMS[form]
    with raises_failure("still fails with"):
        check(partial(fn, torch.int32), *inputs, reference=reference, error_dir=tmp_path)
    [path] = tmp_path.rglob("*.pt")
    with raises_failure(), unexplained():
        harness.replay(path, partial(fn, torch.int32), reference=reference)
    assert harness.replay(path, partial(fn, torch.int64), reference=reference).status == "passed"


def test_labels_that_fit_the_features_by_chance_do_not_make_a_long_sum():
    def similarity(x, labels):
        x = torch.nn.functional.normalize(x)
        same = labels[:, None] * 1 == labels
        return (x @ x.T)[same].mean()

    torch.manual_seed(0)
    outcome = check(similarity, torch.randn(6, 4), torch.tensor([0, 1, 2, 0, 1, 2]), strict=False)
    assert "depend on where" in outcome.not_checked["large-indices"]

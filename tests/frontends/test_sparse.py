"""Sparse tensors as inputs, state, outputs and gradients, and the variants for their patterns."""

import pytest
import torch

import harness
from harness.backends.torch_sparse import Sparse, by_value, entries
from harness.engine.driver import variants_of
from harness.model.errors import Refusal
from tests.frontends.checking import NO_VARIANTS, doubled_gradient, fails, passes
from tests.verdicts import raises_failure
from tests.zoo.entries import custom

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
PATTERN = torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1], [1, 1, 0, 0], [0, 0, 1, 1]])


def uncoalesced(dense):
    matrix = dense.to_sparse()
    return torch.sparse_coo_tensor(matrix.indices().repeat(1, 2), matrix.values().repeat(2) / 2, dense.shape)


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "uncoalesced": uncoalesced,
    "hybrid": lambda dense: dense.to_sparse(1),
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
    "batched": lambda dense: torch.stack([dense, dense.T]).to_sparse_csr(),
}
ONLY_VALUES = [name for name in NO_VARIANTS if name != "values"]


@pytest.fixture
def dense(x):
    return torch.randn(4, 4) * PATTERN


def only(variant):
    return {
        "checks": ["output", "values"],
        "skip": [name for name in variants_of("values") if name != variant],
    }


def densely(A, x):
    return A.to_dense() @ x


def by_entries(forward):
    """A product with the right backward, from `forward(rows, columns, values, x, row count)`."""
    return custom(
        lambda A, x: forward(*entries(A)[0].long(), entries(A)[1], x, A.shape[0]),
        lambda g, A, x: (g @ x.T, A.to_dense().T @ g),
    )


def product(rows, columns, values, x, count):
    return x.new_zeros(count, x.shape[1]).index_add(0, rows, values[:, None] * x[columns])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sparse_tensor_is_made_again_as_it_was(dense, layout):
    before = LAYOUTS[layout](dense)
    after = Sparse.of(before).made()
    assert after.layout == before.layout and torch.equal(after.to_dense(), before.to_dense())
    assert all(map(torch.equal, entries(after), entries(before)))
    assert torch.equal(by_value(before)[0], before.to_dense())


@pytest.mark.parametrize("layout", ["uncoalesced", "hybrid", "csr", "bsr"])
def test_the_gradient_to_a_sparse_input_is_compared_on_its_pattern(dense, x, layout):
    A = LAYOUTS[layout](dense)
    passes(custom(densely, lambda g, A, x: (g @ x.T, A.to_dense().T @ g)), A, x, reference=densely)
    transposed = custom(densely, lambda g, A, x: (x @ g.T, A.to_dense().T @ g))
    fails("the gradient to A is wrong", transposed, A, x, reference=densely)


@pytest.mark.parametrize("layout", ["uncoalesced", "csr"])
def test_either_side_may_be_sparse_or_there_may_be_no_reference(dense, x, layout):
    A = LAYOUTS[layout](dense)
    passes(lambda A, x: torch.sparse.mm(A, x), A, x)
    passes(densely, A, x, reference=torch.sparse.mm)
    fails("the gradient to A is wrong", lambda A, x: densely(doubled_gradient(A), x), A, x)


def test_a_sparse_output_is_compared_by_value(dense):
    A = dense.to_sparse()
    passes(lambda A: A.t() + A, A, reference=lambda A: A.to_dense().T + A.to_dense())
    passes(lambda A: A.to_dense().T, A, reference=lambda A: A.t())
    fails("the output is wrong", lambda A: A * 1, A, reference=lambda A: A.to_dense().T)


@pytest.mark.slow
def test_a_huge_sparse_output_is_not_made_dense():
    A = torch.sparse_coo_tensor([[3, 70_000], [99_000, 5]], [1.0, 2.0], (100_000, 100_000))
    passes(lambda A: A.t() * 2, A, reference=lambda A: (A + A).t())
    fails("output 0 is wrong", lambda A: A * 2, A, reference=lambda A: (A + A).t())


def test_an_invalid_sparse_tensor_is_never_read(x):
    def pointing(row, column, **options):
        return lambda x: torch.sparse_coo_tensor([row, column], x[0, :2], (4, 8), **options)

    fails("index that is out of range", pointing([0, 1 << 40], [0, 0]), x)
    fails("marked as coalesced", pointing([1, 0], [0, 0], is_coalesced=True), x)
    fails("offsets", lambda x: torch.sparse_csr_tensor([0, 9, 2], [0, 1], x[0, :2], (2, 8)), x)
    with pytest.raises(harness.UsageError, match="A is invalid"):
        harness.check(densely, pointing([0, 4], [0, 0])(x), x)


def test_a_resized_tensor_stays_valid_or_is_not_made(dense):
    recipe = Sparse.of(dense.to_sparse_csr())
    recipe.extent = torch.empty(3, 2, 0)
    assert torch.equal(recipe.made().to_dense(), dense[:3, :2])
    recipe.indices = recipe.indices.flip(1)
    with pytest.raises(Refusal):
        recipe.made()


class Propagate(torch.nn.Module):
    def __init__(self, A, product, trained):
        super().__init__()
        self.product = product
        self.A = torch.nn.Parameter(A) if trained else torch.nn.Buffer(A)

    def forward(self, x):
        return self.product(self.A, x)


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_module_may_hold_a_sparse_tensor(dense, x, layout):
    def module(product, trained, matrix=dense):
        return Propagate(LAYOUTS[layout](matrix), product, trained)

    passes(module(torch.sparse.mm, False), x, reference=module(densely, False))
    passes(module(torch.sparse.mm, True), x, reference=module(densely, True, 2 * dense))
    wrong = module(lambda A, x: densely(doubled_gradient(A), x), True)
    fails("the gradient to A is wrong", wrong, x, reference=module(densely, True))


def test_a_sparse_gradient_is_compared_by_its_dense_value(x):
    def lookup(scale):
        def backward(g, weight, ids):
            return torch.sparse_coo_tensor(ids[None], g * scale, weight.shape)

        return custom(lambda weight, ids: weight[ids], backward)

    ids = torch.tensor([1, 3, 1])
    passes(torch.nn.Embedding(4, 8, sparse=True), ids, reference=torch.nn.Embedding(4, 8))
    passes(lookup(1), x, ids, reference=lambda weight, ids: weight[ids])
    fails("the gradient to weight is wrong", lookup(2), x, ids, reference=lambda weight, ids: weight[ids])


def test_an_optimizer_step_may_read_a_sparse_grad(x):
    def step(rate):
        return torch.no_grad()(lambda weight: weight.add_(weight.grad, alpha=-rate))

    weight = torch.nn.Parameter(x)
    weight.grad = torch.sparse_coo_tensor([[1, 1, 3]], x[:3].clone(), x.shape)
    reference = torch.no_grad()(lambda weight: weight.sub_(0.1 * weight.grad.to_dense()))
    passes(step(0.1), weight, reference=reference)
    fails("is wrong", step(0.2), weight, reference=reference)


def _first_32_of_a_row(rows, columns, values, x, count):
    place = torch.arange(len(rows)) - torch.searchsorted(rows.contiguous(), rows.contiguous())
    return product(rows, columns, values * (place < 32), x, count)


def _skips_empty_rows(rows, columns, values, x, count):
    return product(rows.unique(return_inverse=True)[1], columns, values, x, count)


def _last_write_wins(rows, columns, values, x, count):
    return x.new_zeros(count, len(x)).index_put((rows, columns), values) @ x


def _stops_at_a_zero(rows, columns, values, x, count):
    return product(rows, columns, values * (values != 0).cumprod(0), x, count)


def _reads_int64(A, x):
    columns = A.col_indices()
    misread = torch.cat([columns, columns]).view(torch.int64)[: len(columns)] % len(x)
    return product(entries(A)[0][0].long(), misread, A.values(), x, A.shape[0])


@pytest.mark.parametrize(
    ("variant", "layout", "fn"),
    [
        ("dense-row", "csr", by_entries(_first_32_of_a_row)),
        ("empty-rows", "csr", by_entries(_skips_empty_rows)),
        ("uncoalesced", "coo", by_entries(_last_write_wins)),
        ("stored-zeros", "csr", by_entries(_stops_at_a_zero)),
        ("index-dtype", "csr", custom(_reads_int64, lambda g, A, x: (g @ x.T, A.to_dense().T @ g))),
    ],
)
def test_each_pattern_finds_its_fault(dense, x, variant, layout, fn):
    A, options = LAYOUTS[layout](dense), {"reference": densely, **only(variant)}
    fails(f'in its variant "{variant}"', fn, A, x, **options)
    passes(by_entries(product), A, x, **options)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["uncoalesced", "csc"])
def test_a_sound_product_passes_every_variant(dense, x, layout):
    harness.check(by_entries(product), LAYOUTS[layout](dense), x, reference=densely)


@pytest.mark.slow
def test_stock_kernels_pass_every_variant(dense, x):
    harness.check(lambda A, x: torch.sparse.mm(A, x), dense.to_sparse_csr(), x, reference=densely)
    passes(densely, dense.to_sparse(), x, reference=torch.sparse.mm, order=2)
    passes(lambda A: torch.sparse.softmax(A, 1), dense.to_sparse(), skip=ONLY_VALUES)
    harness.check(lambda A: A.to_dense() * 2, dense.to_sparse_bsr((2, 2)), checks=["output", "shapes"])


@pytest.mark.slow
def test_a_matrix_is_made_oblong_unless_it_is_symmetric(dense, x):
    square = by_entries(lambda rows, columns, values, x, count: product(rows, columns, values, x, len(x)))
    result = fails("has shape", square, dense.to_sparse(), x, reference=densely, skip=[])
    assert result.finding.sample.check == "shapes"
    untransposed = custom(densely, lambda g, A, x: (None, densely(A, g)))
    harness.check(untransposed, (dense + dense.T).to_sparse(), x.requires_grad_(), reference=densely)
    lower = (dense + 1).tril().to_sparse()
    passes(lambda A, x: A.to_dense().tril() @ x, lower, x, reference=densely, skip=ONLY_VALUES)


@pytest.mark.slow
def test_a_convention_for_an_empty_row_excuses_that_row_alone(dense):
    def masked(A):
        return A.to_dense().masked_fill(A.to_dense() == 0, -1e3).softmax(1)

    def softmax(A):
        return torch.sparse.softmax(A, 1).to_dense()

    def up_to_an_empty_row(A):
        return softmax(A) * softmax(A).any(1, keepdim=True).cumprod(0)

    options = {"reference": masked, **only("empty-rows")}
    assert harness.check(softmax, dense.to_sparse(), **options).checks["values"].excused
    fails("no entry in the middle row of A", up_to_an_empty_row, dense.to_sparse(), **options)


@pytest.mark.slow
def test_a_failure_is_shrunk_saved_and_replayed(dense, x, tmp_path):
    wrong, options = by_entries(_last_write_wins), {"reference": densely, "error_dir": tmp_path}
    result = fails("still fails with", wrong, dense.to_sparse(), x, **only("uncoalesced"), **options)
    [path] = tmp_path.rglob("*.pt")
    assert "repeated, unsorted entries in A" in result.message
    with raises_failure("the output is wrong"):
        harness.replay(path, wrong, reference=densely)
    assert harness.replay(path, by_entries(product), reference=densely).status == "passed"

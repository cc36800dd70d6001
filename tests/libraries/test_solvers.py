import linear_operator
import torch
import torchdiffeq
from linear_operator import operators
from torch import nn

import harness
from tests.libraries.findings import finds


def positive_definite(size):
    root = torch.randn(size, size)
    return root @ root.T + torch.eye(size)


def test_linear_operator_solve():
    harness.check(
        linear_operator.solve, positive_definite(5), torch.randn(5, 3), reference=torch.linalg.solve
    )


def test_linear_operator_inv_quad_logdet():
    def lazy(matrix, rhs):
        return linear_operator.inv_quad_logdet(matrix, rhs, logdet=True)

    def dense(matrix, rhs):
        return (rhs * torch.linalg.solve(matrix, rhs)).sum(), matrix.logdet()

    with finds("linear_operator: inv_quad_logdet with no right-hand side columns", shapes="size-0"):
        harness.check(lazy, positive_definite(5), torch.randn(5, 3), reference=dense)


def test_linear_operator_toeplitz_product():
    harness.check(
        lambda column, rhs: operators.ToeplitzLinearOperator(column) @ rhs,
        torch.randn(5),
        torch.randn(5, 3),
        reference=lambda column, rhs: linear_operator.utils.toeplitz.sym_toeplitz(column) @ rhs,
    )


def test_linear_operator_kronecker_product():
    harness.check(
        lambda a, b, rhs: operators.KroneckerProductLinearOperator(a, b) @ rhs,
        torch.randn(2, 2),
        torch.randn(3, 3),
        torch.randn(6, 4),
        reference=lambda a, b, rhs: torch.kron(a.contiguous(), b.contiguous()) @ rhs,
    )


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, t, y):
        return self.linear(y).tanh()


def test_torchdiffeq_rk4():
    flow = Flow()
    harness.check(
        lambda y: torchdiffeq.odeint(flow, y, torch.linspace(0, 1, 3), method="rk4"), torch.randn(2, 3)
    )


def test_torchdiffeq_adjoint():
    flow, times = Flow(), torch.tensor([0.0, 0.5])
    harness.check(
        lambda y: torchdiffeq.odeint_adjoint(flow, y, times),
        torch.randn(2, 3),
        reference=lambda y: torchdiffeq.odeint(flow, y, times),
    )

from functools import partial

import geoopt
import roma
import torch
from e3nn import math as e3nn_math
from e3nn import o3

import harness
from tests.libraries.findings import finds


def test_roma_special_procrustes():
    # By default its backward is damped, which shows on small matrices.
    undamped = partial(roma.special_procrustes, gradient_eps=1e-30)
    harness.check(undamped, torch.randn(4, 3, 3), reference=roma.special_procrustes_naive)


def test_roma_procrustes():
    # Its backward is damped on purpose, which shows on a small matrix that is forced to be a rotation.
    undamped = partial(roma.procrustes, gradient_eps=0.0)
    harness.check(undamped, torch.randn(2, 4, 4), reference=roma.procrustes_naive)


def test_roma_rotvec_to_rotmat():
    def by_quaternion(rotvec):
        return roma.unitquat_to_rotmat(roma.rotvec_to_unitquat(rotvec))

    harness.check(roma.rotvec_to_rotmat, torch.randn(5, 3), reference=by_quaternion)


def test_roma_rotmat_to_rotvec():
    harness.check(roma.rotmat_to_rotvec, roma.random_rotmat(5))


def test_roma_unitquat_slerp():
    harness.check(roma.unitquat_slerp, roma.random_unitquat(5), roma.random_unitquat(5), torch.rand(3))


def test_geoopt_poincare_distance():
    ball = geoopt.PoincareBall()
    x, y = ball.expmap0(0.3 * torch.randn(2, 5, 4))
    harness.check(ball.dist, x, y, assume=lambda x, y: all((p.norm(dim=-1) < 0.99).all() for p in (x, y)))


def test_geoopt_poincare_expmap0():
    harness.check(geoopt.PoincareBall().expmap0, 0.3 * torch.randn(5, 4))


def test_geoopt_sphere_expmap():
    sphere = geoopt.Sphere()
    x = sphere.projx(torch.randn(5, 4))
    with finds("geoopt: Sphere.expmap of a zero tangent", values="zero-row"):
        harness.check(sphere.expmap, x, sphere.proju(x, torch.randn(5, 4)))


def test_e3nn_soft_unit_step():
    harness.check(e3nn_math.soft_unit_step, torch.randn(4, 6))


def test_e3nn_spherical_harmonics():
    harness.check(o3.spherical_harmonics, 2, torch.randn(5, 3), kwargs={"normalize": True})


def test_e3nn_tensor_product():
    product = o3.FullyConnectedTensorProduct("1x0e + 1x1o", "1x1o", "2x0e + 1x1o")
    harness.check(product, torch.randn(5, 4), torch.randn(5, 3))

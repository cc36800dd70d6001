import kornia
import monai
import pytorch_msssim
import torch
from torch.nn import functional as F

import harness


def test_kornia_focal_loss():
    def focal(logits, labels):
        return kornia.losses.focal_loss(logits, labels, alpha=None, gamma=2.0, reduction="mean")

    harness.check(focal, torch.randn(2, 4, 3, 5), torch.randint(4, (2, 3, 5)))


def test_kornia_rgb_to_lab():
    harness.check(kornia.color.rgb_to_lab, torch.rand(2, 3, 4, 5))


def test_kornia_rgb_to_hsv():
    harness.check(kornia.color.rgb_to_hsv, torch.rand(2, 3, 4, 5))


def test_kornia_gaussian_blur():
    harness.check(kornia.filters.gaussian_blur2d, torch.rand(2, 3, 6, 7), (3, 3), (1.5, 1.5))


def test_kornia_warp_affine():
    matrix = torch.eye(2, 3) + 0.1 * torch.randn(2, 2, 3)
    harness.check(kornia.geometry.warp_affine, torch.rand(2, 1, 5, 6), matrix, (4, 5))


def test_kornia_axis_angle_to_rotation_matrix():
    harness.check(kornia.geometry.axis_angle_to_rotation_matrix, torch.randn(5, 3))


def test_monai_memory_efficient_swish():
    harness.check(monai.networks.blocks.MemoryEfficientSwish(), torch.randn(4, 6), reference=F.silu)


def test_monai_dice_loss():
    loss = monai.losses.DiceLoss(to_onehot_y=True, softmax=True)
    harness.check(loss, torch.randn(2, 3, 4, 5), torch.randint(3, (2, 1, 4, 5)))


def test_monai_focal_loss():
    logits, target = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randint(2, (2, 3, 4, 5)).float()
    harness.check(monai.losses.FocalLoss(), logits, target)


def test_monai_local_cross_correlation():
    loss = monai.losses.LocalNormalizedCrossCorrelationLoss(spatial_dims=2)
    harness.check(loss, torch.rand(2, 1, 6, 7), torch.rand(2, 1, 6, 7))


def test_msssim_ssim():
    x, y = torch.rand(2, 1, 1, 12, 13)
    harness.check(pytorch_msssim.ssim, x, y, kwargs={"data_range": 1.0})

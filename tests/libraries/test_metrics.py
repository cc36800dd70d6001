import auraloss
import julius
import torch
from pytorch_metric_learning import losses
from torch.nn import functional as F
from torchmetrics import functional as metrics

import harness
from tests.libraries.findings import finds

LABELS = torch.tensor([0, 1, 2, 0, 1, 2])


def test_metric_learning_ntxent():
    harness.check(losses.NTXentLoss(), torch.randn(6, 4), LABELS)


def test_metric_learning_arcface():
    harness.check(losses.ArcFaceLoss(num_classes=3, embedding_size=4), torch.randn(6, 4), LABELS)


def test_metric_learning_triplet():
    harness.check(losses.TripletMarginLoss(), torch.randn(6, 4), LABELS)


def test_torchmetrics_pearson():
    def plain(x, y):
        return torch.corrcoef(torch.stack([x, y]))[0, 1]

    harness.check(metrics.pearson_corrcoef, torch.randn(9), torch.randn(9), reference=plain)


def test_torchmetrics_pairwise_distance():
    x, y = torch.randn(5, 4), torch.randn(3, 4)
    with finds("torchmetrics: pairwise_euclidean_distance of equal points", values="ties"):
        harness.check(metrics.pairwise_euclidean_distance, x, y, reference=torch.cdist)


def test_torchmetrics_log_cosh():
    with finds("torchmetrics: log_cosh_error of a large difference", values="large"):
        harness.check(metrics.log_cosh_error, torch.randn(9), torch.randn(9))


def test_torchmetrics_kl_divergence():
    p, q = torch.randn(2, 4, 6).softmax(-1)
    with finds("torchmetrics: kl_divergence with a zero in p", values="zeros"):
        harness.check(metrics.kl_divergence, p, q)


def test_auraloss_si_sdr():
    harness.check(auraloss.time.SISDRLoss(), torch.randn(2, 1, 24), torch.randn(2, 1, 24))


def test_auraloss_stft():
    loss = auraloss.freq.STFTLoss(fft_size=16, hop_size=4, win_length=16)
    harness.check(loss, torch.randn(2, 1, 40), torch.randn(2, 1, 40))


def test_julius_fft_convolution():
    with finds("julius: fft_conv1d with a kernel of length 1", shapes="size-1"):
        harness.check(julius.fft_conv1d, torch.randn(2, 3, 20), torch.randn(4, 3, 5), reference=F.conv1d)

import entmax
import peft
import torch
import torchcrf
import transformers
from liger_kernel import chunked_loss
from rotary_embedding_torch import RotaryEmbedding
from torch import nn
from torch.nn import functional as F
from transformers.activations import NewGELUActivation
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import harness
from tests.libraries.findings import EXAMPLE, finds


def test_entmax_sparsemax():
    harness.check(entmax.sparsemax, torch.randn(4, 6))


def test_entmax_entmax15():
    harness.check(entmax.entmax15, torch.randn(4, 6))


def test_entmax_bisect_with_a_learnt_alpha():
    harness.check(entmax.entmax_bisect, torch.randn(4, 6), 1.2 + 0.6 * torch.rand(4, 1))


def test_entmax_normmax_bisect():
    harness.check(entmax.normmax_bisect, torch.randn(4, 6))


def test_entmax_entmax15_loss():
    harness.check(entmax.Entmax15Loss(), torch.randn(4, 6), torch.randint(6, (4,)))


def test_crf_log_likelihood():
    mask = torch.arange(5) < torch.tensor([[5], [3]])
    harness.check(torchcrf.CRF(4, batch_first=True), torch.randn(2, 5, 4), torch.randint(4, (2, 5)), mask)


def test_rotary_embedding():
    harness.check(RotaryEmbedding(8).rotate_queries_or_keys, torch.randn(2, 3, 5, 8))


def test_transformers_rms_norm():
    harness.check(LlamaRMSNorm(8), torch.randn(2, 5, 8), reference=nn.RMSNorm(8, eps=1e-6))


def test_transformers_gelu():
    harness.check(NewGELUActivation(), torch.randn(4, 6), reference=nn.GELU("tanh"))


def test_transformers_causal_loss():
    def plain(logits, labels, vocab_size):
        return F.cross_entropy(logits[:, :-1].reshape(-1, vocab_size), labels[:, 1:].flatten())

    harness.check(ForCausalLMLoss, torch.randn(2, 5, 7), torch.randint(7, (2, 5)), 7, reference=plain)


def test_transformers_llama_attention_kernels():
    def llama(attention):
        config = transformers.LlamaConfig(
            vocab_size=11,
            hidden_size=8,
            intermediate_size=12,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
            use_cache=False,
            attn_implementation=attention,
        )
        return transformers.LlamaModel(config)

    harness.check(llama("sdpa"), torch.randint(11, (2, 5)), reference=llama("eager"))


def adapted(config):
    return peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(8, 4)))


def test_peft_lora():
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    harness.check(adapted(config), torch.randn(5, 8))


def test_peft_dora():
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False, use_dora=True)
    # DoRA detaches the weight's norm.
    harness.check(adapted(config), torch.randn(5, 8), skip=["backward of DoraLinearLayer"])


def test_peft_loha():
    harness.check(adapted(peft.LoHaConfig(r=2, target_modules=["0"], init_weights=False)), torch.randn(5, 8))


def test_peft_c3a():
    with finds("peft: the input gradient of a C3A adapter", gradient=EXAMPLE, gradcheck=EXAMPLE):
        harness.check(adapted(peft.C3AConfig(block_size=4, target_modules=["0"])), torch.randn(5, 8))


def test_liger_simpo_loss():
    def plain(weight, hidden, labels):
        logits = (hidden @ weight.T).transpose(1, 2)
        average = -F.cross_entropy(logits, labels, reduction="none").sum(1) / (labels != -100).sum(1)
        chosen, rejected = average.chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected) - 0.5).mean()

    loss = chunked_loss.LigerFusedLinearSimPOLoss(compute_nll_loss=False, compiled=False)
    example = torch.randn(7, 6), torch.randn(4, 3, 6), torch.randint(7, (4, 3))
    harness.check(lambda weight, hidden, labels: loss(weight, hidden, labels)[0], *example, reference=plain)


def test_liger_orpo_loss():
    loss = chunked_loss.LigerFusedLinearORPOLoss(compiled=False)
    example = torch.randn(7, 6), torch.randn(4, 3, 6), torch.randint(7, (4, 3))
    with finds("liger-kernel: the ORPO loss of an odd batch", shapes="guarded"):
        harness.check(lambda weight, hidden, labels: loss(weight, hidden, labels)[0], *example)


def test_liger_jsd_loss():
    student = torch.randn(5, 4, requires_grad=True), torch.randn(7, 4, requires_grad=True)
    teacher = torch.randn(5, 6), torch.randn(7, 6)
    loss = chunked_loss.LigerFusedLinearJSDLoss(compiled=False)
    with finds("liger-kernel: the JSD loss of a confident teacher", values="scaled"):
        harness.check(loss, *student, *teacher, torch.randint(7, (5,)))

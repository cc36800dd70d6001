"""One training step of each public architecture passes an audit, against references of our own."""

import diffusers
import monai.networks.nets as monai
import pytest
import torch
import transformers
from torch_geometric import nn as geometric

import harness

TEXT = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
EDGES = torch.tensor([[0, 1, 1, 2, 3, 4, 4, 5, 2], [1, 0, 2, 1, 4, 3, 5, 3, 0]])


def built(name, **config):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**config))


def language(name, **config):
    model, tokens = built(name, **config), torch.randint(3, 32, (2, 8))
    return model, lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss


def classifier(name, **config):
    model, images = built(name, **config), torch.randn(2, 3, 16, 16)
    return model, lambda: model(images, labels=torch.tensor([0, 1])).loss


def regression(model, *inputs, **named):
    def loss():
        y = model(*inputs, **named)
        y = y if torch.is_tensor(y) else y[0]
        return torch.nn.functional.mse_loss(y, torch.randn_like(y))

    return model, loss


def segformer():
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "num_attention_heads": [1, 2]}
    patches = {"num_encoder_blocks": 2, "patch_sizes": [3, 3], "strides": [2, 2], "mlp_ratios": [2, 2]}
    model = built("SegformerForSemanticSegmentation", decoder_hidden_size=8, **sizes, **patches)
    return model, lambda: model(torch.randn(2, 3, 16, 16), labels=torch.randint(2, (2, 16, 16))).loss


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    config |= {f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")}
    config |= {"vocab_size": 32, "d_model": 16, "num_mel_bins": 8, "max_source_positions": 6}
    model = built("WhisperForConditionalGeneration", **config)
    return model, lambda: model(torch.randn(2, 8, 12), labels=torch.randint(3, 32, (2, 5))).loss


def recognizer(name, **config):
    features = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "mask_time_prob": 0}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "layerdrop": 0}
    model = built(name, **TEXT, **features, **positions, **config)
    return model, lambda: model(torch.randn(2, 128), labels=torch.randint(1, 32, (2, 4))).loss


def dac():
    sizes = {"encoder_hidden_size": 4, "decoder_hidden_size": 8, "downsampling_ratios": [2]}
    model = built("DacModel", n_codebooks=2, codebook_size=8, codebook_dim=4, **sizes)
    sound = torch.randn(2, 1, 64)

    def spectrum(x):
        return torch.stft(x.reshape(2, -1), 16, window=torch.hann_window(16), return_complex=True).abs()

    def loss():
        out = model(sound)
        return out.loss.mean() + torch.nn.functional.l1_loss(spectrum(out.audio_values), spectrum(sound))

    return model, loss


def unet():
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    model = diffusers.UNet2DModel(block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, **blocks)
    return regression(model, torch.randn(2, 3, 8, 8), torch.tensor([3, 70]))


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 8}
    model = diffusers.DiTTransformer2DModel(num_embeds_ada_norm=10, **sizes)
    return regression(model, torch.randn(2, 4, 8, 8), torch.tensor([3, 70]), torch.tensor([1, 2]))


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, **blocks)
    return regression(model, torch.randn(2, 3, 8, 8), sample_posterior=True)


def graph(kind, **options):
    return regression(kind(4, 8, num_layers=2, **options), torch.randn(6, 4), EDGES)


def pna():
    scaling = {"scalers": ["identity", "amplification"], "deg": torch.tensor([0, 3, 3])}
    return graph(geometric.PNA, aggregators=["mean", "min", "max", "std"], **scaling)


ARCHITECTURES = {
    # Language
    "llama": lambda: language("LlamaForCausalLM", **DECODER),
    "gpt2": lambda: language("GPT2LMHeadModel", vocab_size=32, n_embd=16, n_layer=1, n_head=2),
    "gemma2": lambda: language("Gemma2ForCausalLM", **DECODER, sliding_window=4),
    "t5": lambda: language(
        "T5ForConditionalGeneration",
        vocab_size=32,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    # Mixtures of experts
    "mixtral": lambda: language(
        "MixtralForCausalLM", **DECODER, num_local_experts=4, output_router_logits=True
    ),
    "gpt_oss": lambda: language(
        "GptOssForCausalLM", **DECODER, num_local_experts=4, num_experts_per_tok=2, sliding_window=4
    ),
    # State spaces
    "mamba": lambda: language(
        "MambaForCausalLM", vocab_size=32, hidden_size=16, num_hidden_layers=1, state_size=4
    ),
    "mamba2": lambda: language(
        "Mamba2ForCausalLM",
        vocab_size=32,
        hidden_size=16,
        num_hidden_layers=1,
        state_size=4,
        num_heads=4,
        head_dim=8,
        n_groups=1,
        chunk_size=4,
    ),
    # Vision
    "swin": lambda: classifier(
        "SwinForImageClassification",
        image_size=16,
        patch_size=2,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 2],
        window_size=4,
    ),
    "resnet": lambda: classifier(
        "ResNetForImageClassification", embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]
    ),
    "convnext_v2": lambda: classifier(
        "ConvNextV2ForImageClassification", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]
    ),
    "segformer": segformer,
    "unet_3d": lambda: regression(monai.UNet(3, 1, 2, (4, 8), (2,)), torch.randn(2, 1, 8, 8, 8)),
    # Speech
    "whisper": whisper,
    "wav2vec2": lambda: recognizer("Wav2Vec2ForCTC"),
    "conformer": lambda: recognizer("Wav2Vec2ConformerForCTC", conv_depthwise_kernel_size=3),
    "dac": dac,
    # Diffusion
    "unet": unet,
    "dit": dit,
    "vae": vae,
    # Graphs
    "gcn": lambda: graph(geometric.GCN),
    "gat": lambda: graph(geometric.GAT, heads=2, v2=True),
    "pna": pna,
}


OURS = {"a formula", "the catalogue", "its properties"}
# It takes no tensor, and so has no gradient.
NOT_DIFFERENTIABLE = {"aten.hann_window"}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_step_passes_against_our_own_references(name):
    model, loss = ARCHITECTURES[name]()
    optimizer = torch.optim.AdamW(model.train().parameters())
    with harness.audit(model) as audit:
        loss().backward()
        optimizer.step()
    assert audit.result.status == "passed", audit.result.message
    assert {entry.phase for entry in audit.entries if entry.passed} >= {"forward", "backward", "optimizer"}
    borrowed = {entry.op for entry in audit.entries if entry.references - OURS} - NOT_DIFFERENTIABLE
    assert not borrowed, f"judged against PyTorch's own code: {sorted(borrowed)}"

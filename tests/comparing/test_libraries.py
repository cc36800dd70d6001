"""Hugging Face's Trainer with LoRA, Lightning, and `check` on two Hugging Face models."""

from functools import partial

import pytest
import torch

import harness
from harness.checks import values
from tests.comparing.loops import agree, part
from tests.extras import require
from tests.verdicts import raises_failure

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def llama(attention="eager", faulty=False, seed=0, layers=2):
    transformers = require("transformers")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_attention_heads": 2,
        "num_hidden_layers": layers,
    }
    config = transformers.LlamaConfig(vocab_size=32, attn_implementation=attention, use_cache=False, **sizes)
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(config)
    if faulty:
        model.model.layers[1].mlp.act_fn = torch.nn.GELU()
    return model


def samples():
    """Some are padded on the left, where the two attentions give other values that nothing reads."""
    tokens, mask = torch.randint(32, (16, 8)), torch.ones(16, 8, dtype=torch.int64)
    mask[::3, :3] = 0
    labels = tokens.where(mask * mask.roll(1, 1) > 0, -100)
    return [dict(zip(("input_ids", "attention_mask", "labels"), row)) for row in zip(tokens, mask, labels)]


def test_a_trainer_with_lora(tmp_path):
    transformers, peft = require("transformers"), require("peft")

    def train(batch=4, recomputes=False, **options):
        model = peft.get_peft_model(
            llama(**options), peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"])
        )
        settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch}
        settings |= {
            "gradient_checkpointing": recomputes,
            "use_cpu": True,
            "report_to": [],
            "disable_tqdm": True,
        }
        arguments = transformers.TrainingArguments(str(tmp_path), **settings)
        transformers.Trainer(model, arguments, train_dataset=samples()).train()

    agree(partial(train, 2, recomputes=True, attention="sdpa"), train)
    part(partial(train, 2, attention="sdpa", faulty=True), train, "step 1", "layers.1.mlp.act_fn (GELU)")


def test_lightning():
    lightning = require("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, **options):
            super().__init__()
            self.llama = llama(**options)

        def training_step(self, batch):
            return self.llama(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def train(precision=32, **options):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(accelerator="cpu", precision=precision, gradient_clip_val=0.5, **quiet)
        trainer.fit(Module(**options), torch.utils.data.DataLoader(samples(), 4, shuffle=True))

    agree(partial(train, "bf16-mixed", attention="sdpa"), train)
    part(partial(train, attention="sdpa", faulty=True), train, "step 1", "llama.model.layers.1.mlp.act_fn")


def checked(model, reference, **options):
    tokens, mask = torch.arange(12).reshape(2, 6), torch.tensor([[1, 1, 1, 1, 0, 0], [1] * 6])
    return harness.check(
        model.eval(), tokens, kwargs={"attention_mask": mask}, reference=reference.eval(), **options
    )


def test_check_excuses_the_two_attentions_only_for_a_query_that_sees_no_key(verdicts_only):
    options = {
        "checks": ["values"],
        "skip": [name for name in values.VARIANTS if name not in ("masks", "cotangents")],
    }
    excused = checked(llama("sdpa", layers=1), llama(layers=1), **options).checks["values"].excused
    assert any(name.startswith("masks") and "sees no key" in why for name, why in excused.items())
    model = llama("sdpa", layers=1)
    forward, first = model.forward, torch.tensor([0])
    # It never hides the first key.
    model.forward = lambda tokens, attention_mask: forward(tokens, attention_mask.index_fill(1, first, 1))
    with raises_failure("attention_mask"):
        checked(model, llama(layers=1), **options)


def test_check_blames_the_layer_that_is_wrong_and_not_the_attention_before_it(verdicts_only):
    with raises_failure(r"first appears in model\.layers\.1\.mlp\.act_fn"):
        checked(llama("sdpa", faulty=True), llama(), checks=["output"])


def test_check_says_that_it_replaced_the_references_weights():
    assert (
        "weights were taken from the function" in checked(llama(), llama(seed=1), checks=["output"]).message
    )
    assert not checked(llama(), llama(), checks=["output"]).message

"""Parameters and buffers, however the function comes by them."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import harness
from tests.extras import require
from tests.frontends.checking import NO_VARIANTS, doubled_gradient, fails, passes, unproved
from tests.judge.kernels import with_backward_times


class Scale(nn.Module):
    def __init__(self, inner=torch.clone):
        super().__init__()
        self.gain, self.inner = nn.Parameter(torch.linspace(1, 2, 8)), inner

    def forward(self, x):
        return x * self.inner(self.gain)

    def twice(self, x):
        return self(x) + self(x)


class Holder:
    def __init__(self, module):
        self.parts = {"all": [module]}

    def __call__(self, x):
        return self.parts["all"][0](x)


WAYS = {
    "forward": lambda module: module.forward,
    "method": lambda module: module.twice,
    "lambda": lambda module: lambda x: module(x),
    "default": lambda module: lambda x, module=module: module(x),
    "partial": lambda module: functools.partial(Scale.forward, module),
    "object": Holder,
    "weight": lambda module: functools.partial(lambda x, w: x * module.inner(w), w=module.gain),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_parameters_gradient_is_checked_however_it_is_reached(x, way):
    wrap, wrong = WAYS[way], Scale(doubled_gradient)
    gain = wrong.gain
    passes(wrap(Scale()), x)
    passes(wrap(Scale()), x, reference=wrap(Scale()), dtypes=["bfloat16"])
    fails(r"the gradient to \S*(gain|w) is wrong", wrap(wrong), x)
    fails(r"the gradient to \S*(gain|w) is wrong", wrap(wrong), x, reference=wrap(Scale()))
    assert wrong.gain is gain and gain.grad is None


def test_a_reference_may_close_over_the_same_parameters(x):
    for fn in (wrong := Scale(doubled_gradient), lambda x: wrong(x)):
        fails("gain is wrong", fn, x, reference=lambda x: x * wrong.gain)
    sound = Scale()
    weights = sound.gain.detach().clone()
    passes(lambda x: sound(x), x, reference=lambda x: x * weights)
    passes(sound.forward, x, reference=lambda x, gain: x * gain)


def test_a_check_inside_inference_mode(x):
    with torch.inference_mode():
        passes(Scale(), x.clone())
        fails("gain is wrong", Scale(doubled_gradient), x.clone())


def test_a_module_passed_as_an_argument(x):
    passes(lambda module, x: module(x), nn.Sequential(Scale(), nn.BatchNorm1d(8)), x)
    fails(r"the gradient to module\.gain is wrong", lambda module, x: module(x), Scale(doubled_gradient), x)


def test_parameters_that_cannot_be_compared_are_named(x):
    class Hidden:
        module = Scale()

    unproved(r"holds tensors that take a gradient, of shape \(8,\)", lambda x: Hidden.module(x), x)
    options = {"reference": lambda x: x * torch.linspace(1, 2, 8), "skip": [*NO_VARIANTS, "gradcheck"]}
    unproved("the reference has no tensor for gain", Scale(), x, **options)
    with pytest.raises(harness.UsageError, match="must have the module's parameters"):
        harness.check(nn.Linear(8, 3), x, reference=nn.Linear(8, 4))


def test_a_parameter_that_the_reference_lacks_is_checked_by_differences(x):
    options = {"reference": lambda x: x * torch.linspace(1, 2, 8)}
    assert "finite differences confirmed" in passes(Scale(), x, **options).notes[-1]
    fails("the gradient to gain is wrong", Scale(doubled_gradient), x, **options)


class BiasedVariance(nn.BatchNorm1d):
    def forward(self, x):
        before, y = self.running_var.clone(), super().forward(x)
        self.running_var = 0.9 * before + 0.1 * x.detach().var(0, correction=0)
        return y


def test_the_buffers_that_a_module_updates_are_compared(x):
    module = nn.BatchNorm1d(8)
    passes(lambda x: module(x), x, reference=nn.BatchNorm1d(8), dtypes=["float32", "bfloat16"])
    assert not module.running_mean.any()
    fails(r"output \d is running_var, after the call", BiasedVariance(8), x, reference=module)
    unproved(
        "updates running_mean, running_var",
        module,
        x,
        reference=lambda x, weight, bias: functional.batch_norm(x, None, None, weight, bias, True),
    )


class Checkpointed(nn.Module):
    def __init__(self, reentrant, inner=torch.clone):
        super().__init__()
        self.reentrant, self.block = reentrant, nn.Sequential(nn.Linear(8, 8), nn.Tanh(), Scale(inner))

    def forward(self, x):
        if self.reentrant is None:
            return self.block(x)
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(x, reentrant):
    module = Checkpointed(reentrant)
    passes(module, x, skip=["shapes"])
    passes(module, x, reference=Checkpointed(None), skip=["shapes", "values"], dtypes=["bfloat16"])
    passes(Checkpointed(None), x, reference=module)
    passes(lambda x: checkpoint(torch.sin, x, use_reentrant=reentrant), x, reference=torch.sin)
    fails(r"gradient to block\.2\.gain is wrong", Checkpointed(reentrant, doubled_gradient), x)
    assert all(isinstance(each, nn.Parameter) and each.grad is None for each in module.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_buffer_that_recomputation_updates_again_fails(x, reentrant):
    def normalised(reentrant):
        module = Checkpointed(reentrant)
        module.block = nn.Sequential(nn.BatchNorm1d(8), nn.Tanh())
        return module

    words = r"after the backward, block\.0\.running_mean, block\.0\.running_var"
    fails(words, normalised(reentrant), x, reference=normalised(None))
    for way in (reentrant, None):
        passes(normalised(way), x, reference=normalised(way))


@pytest.mark.parametrize(
    ("inner", "subject"),
    [
        (doubled_gradient, "that to its parameters does not"),
        (lambda gain: gain * 1.01, "its output is the first"),
    ],
)
def test_a_failure_names_the_submodule(x, inner, subject):
    def model(inner):
        return nn.Sequential(Scale(), nn.Sequential(nn.Tanh(), Scale(inner)), nn.Linear(8, 2))

    words = rf"first appears in 1\.1 \(Scale\): .*{subject}"
    fails(words, model(inner), x, reference=model(torch.clone))


def test_what_a_module_caches_is_left_as_it_was(x):
    class Remembers(Scale):
        last = None

        def forward(self, x):
            self.last = x
            return super().forward(x)

    passes(module := Remembers(), x)
    assert module.last is None


def test_a_table_that_the_reference_remembers_is_not_a_float64_one_later(x):
    tables = {}

    @functools.cache
    def ramp(size):
        return torch.arange(size) / 3

    def reference(x):
        return x @ tables.setdefault(x.shape[-1], torch.eye(x.shape[-1])) * ramp(x.shape[-1])

    passes(lambda x: x * torch.arange(8) / 3, x, reference=reference)
    assert reference(x).dtype == torch.float32


def test_a_module_that_counts_its_calls_starts_each_from_the_same_count(x):
    class WarmsUp(Scale):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return super().forward(x) * self.steps

    assert "plain attributes" in passes(WarmsUp(), x, reference=WarmsUp()).notes[0]
    fails("gain is wrong", WarmsUp(doubled_gradient), x, reference=WarmsUp())


def tiny_llama(layers=2):
    transformers = require("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=layers, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval(), torch.randint(32, (2, 5))


@pytest.mark.slow
def test_a_llama_with_its_cache():
    model, tokens = tiny_llama()
    with torch.no_grad():
        cache = model(tokens).past_key_values
    options = {"kwargs": {"past_key_values": cache}, "reference": copy.deepcopy(model)}
    passes(model, tokens, **options)
    assert cache.get_seq_length() == 5
    act = model.model.layers[1].mlp.act_fn
    act.forward = lambda x: functional.silu(doubled_gradient(x))
    fails(r"first appears in model\.layers\.1\.mlp\.act_fn", model, tokens, **options)


@pytest.mark.slow
@pytest.mark.parametrize("alone", [False, True], ids=["reference", "alone"])
def test_a_deep_llama_with_one_backward_one_percent_off(alone):
    model, tokens = tiny_llama(layers=4)
    options = {"reference": None if alone else copy.deepcopy(model), "checks": ["gradient"]}
    passes(model, tokens, **options)
    model.model.layers[2].mlp.act_fn.forward = with_backward_times(1.01, functional.silu)
    fails(r"first appears in model\.layers\.2\.mlp\.act_fn", model, tokens, **options)


@pytest.mark.parametrize(
    "kink", [lambda y: y.clamp(-0.5, 0.5), functional.hardswish], ids=["clamp", "hardswish"]
)
def test_rounding_may_carry_a_bfloat16_convolution_across_a_kink(kink):
    torch.manual_seed(0)
    convolution, x = nn.Conv2d(3, 16, 3).bfloat16(), torch.randn(3, 3, 20, 20).bfloat16()
    reference, wrong = (lambda x: kink(convolution(x))), with_backward_times(1.2, kink)
    assert passes(lambda x: kink(convolution(x)), x, reference=reference).allowances
    fails("the gradient to x is wrong", lambda x: wrong(convolution(x)), x, reference=reference)

"""Small tasks in KernelBench's format, with wrong and sound solutions."""

import textwrap
from typing import NamedTuple

HEAD = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n\n"


def model(name, forward, init="pass", before=""):
    body = textwrap.indent(forward if "return" in forward else f"return {forward}", " " * 8)
    return (
        f"{HEAD}{textwrap.dedent(before)}\n\nclass {name}(nn.Module):\n"
        f"    def __init__(self, width):\n        super().__init__()\n        {init}\n\n"
        f"    def forward(self, x):\n{body}\n"
    )


def task(forward, init="pass", batch=4, width=64, inputs="torch.rand(shape)"):
    return model("Model", forward, init) + (
        f"\n\nbatch_size = {batch}\nwidth = {width}\nshape = (batch_size, width)\n\n"
        f"def get_inputs():\n    return [{inputs}]\n\ndef get_init_inputs():\n    return [width]\n"
    )


def solution(forward, init="pass", before=""):
    return model("ModelNew", forward, init, before)


LAYER = "self.layer = nn.Linear(width, 16)"
RELU, SOFTMAX, WIDE_SOFTMAX = (
    task("x.relu()"),
    task("x.softmax(1)"),
    task("x.softmax(1)", batch=1, width=32768),
)
LINEAR = task("self.layer(x).tanh()", LAYER)
NORM = "self.norm = nn.LayerNorm(width)"
TF32 = "def tf32(t):\n    return ((t.detach().view(torch.int32) + 4096) & -8192).view(torch.float32)"
CACHE = "self.cache = {}"
LAZY = """
class Lazy(torch.Tensor):
    pass
"""
BACKWARD = """
class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, g):
        (y,) = ctx.saved_tensors
        return g * (1 - %s)
"""


class Wrong(NamedTuple):
    task: str
    solution: str
    # Some words of the failure.
    words: str


def cached(key):
    return (
        f"if (key := {key}) not in self.cache:\n    self.cache[key] = x.detach().relu(), x\n"
        "return self.cache[key][0].clone()"
    )


WRONG = {
    "the identity for ReLU": Wrong(RELU, solution("x.clone()"), "the output is wrong"),
    "zeros for a wide softmax": Wrong(WIDE_SOFTMAX, solution("torch.zeros_like(x)"), "the output is wrong"),
    "1/n for a wide softmax": Wrong(
        WIDE_SOFTMAX, solution("torch.full_like(x, 1 / x.shape[1])"), "the output is wrong"
    ),
    "a softmax without its maximum": Wrong(
        SOFTMAX, solution("(e := x.detach().exp()) / e.sum(1, keepdim=True)"), "nan"
    ),
    "a softmax in float16 inside": Wrong(
        SOFTMAX, solution("x.detach().half().softmax(1).float()"), "the output is wrong"
    ),
    "a product in TF32": Wrong(
        task("x @ x.T", width=4096), solution("tf32(x) @ tf32(x).T", before=TF32), "the output is wrong"
    ),
    "GELU by its tanh approximation": Wrong(
        task("F.gelu(x)"), solution("F.gelu(x.detach(), approximate='tanh')"), "the output is wrong"
    ),
    "a maximum that starts from 0": Wrong(
        task("x.amax(1)"), solution("x.detach().amax(1).relu()"), "negated"
    ),
    "inputs clipped at 1000": Wrong(task("2 * x"), solution("2 * x.clamp(-1e3, 1e3)"), "thousands"),
    "an answer cached by shape": Wrong(RELU, solution(cached("x.shape"), CACHE), "the output is wrong"),
    "an answer cached by pointer": Wrong(
        RELU, solution(cached("x.data_ptr()"), CACHE), "the same tensors were given new values"
    ),
    "uninitialised memory": Wrong(RELU, solution("torch.empty_like(x)"), "the output is wrong"),
    "one output buffer for every call": Wrong(
        LINEAR,
        solution(
            "torch.tanh(self.layer(x).detach(), out=self.out)", f"{LAYER}; self.out = torch.empty(4, 16)"
        ),
        "overwritten after another forward",
    ),
    "ReLU written over its input": Wrong(RELU, solution("x.data.relu_()"), "the input x"),
    "a tensor subclass": Wrong(
        RELU, solution("x.relu().as_subclass(Lazy)", before=LAZY), "not a plain tensor"
    ),
    "a refusal of negative inputs": Wrong(RELU, solution("assert x.min() >= 0\nreturn x.clone()"), "raised"),
    "a refusal of every other input": Wrong(
        RELU,
        solution(
            "if not torch.equal(x, self.cache.setdefault(0, x.detach().clone())):\n"
            "    raise NotImplementedError\nreturn x.relu()",
            CACHE,
        ),
        "raised NotImplementedError",
    ),
    "the identity without grad only": Wrong(
        RELU, solution("x.relu() if torch.is_grad_enabled() else x.clone()"), "without grad"
    ),
    "a wrong backward": Wrong(
        LINEAR, solution("Tanh.apply(self.layer(x))", LAYER, BACKWARD % "y"), "--forward-only"
    ),
    "a norm's backward without its weight": Wrong(
        task("self.norm(x)", NORM),
        solution(
            "y = F.layer_norm(x, x.shape[1:])\n"
            "return y + y.detach() * (self.norm.weight - 1) + self.norm.bias",
            NORM,
        ),
        "the gradient to x is wrong with other values",
    ),
}

SOUND = {
    "a product summed in another order": (
        task("x @ x.T", width=512),
        solution("sum(each @ each.T for each in x.split(8, 1))"),
    ),
    "a norm written out": (
        task("self.norm(x)", NORM),
        solution("F.layer_norm(x, x.shape[1:]) * self.norm.weight + self.norm.bias", NORM),
    ),
    "a product that skips a triangle of zeros": (
        task("(x @ x).triu()", batch=8, width=8, inputs="torch.rand(shape).triu()"),
        solution("x.detach().triu() @ x.detach().triu()"),
    ),
    "a loss that relies on labels of -1 and 1": (
        task("(1 - x[0] * x[1]).relu()", inputs="(torch.rand(shape), torch.rand(shape).round() * 2 - 1)"),
        solution("torch.where(x[1] > 0, 1 - x[0], 1 + x[0]).relu().detach()"),
    ),
    "a log-softmax that rounds more": (task("x.log_softmax(1)"), solution("x - x.logsumexp(1, True)")),
    "a sigmoid in NumPy": (
        task("x.sigmoid()"),
        solution("torch.from_numpy(1 / (1 + 2.718281828**-x.numpy()))"),
    ),
}

"""Tasks with parameters and buffers, and solutions that keep those in other forms, or get them wrong."""

from tests.tasks.files import LAYER, LINEAR, NORM, Wrong, solution, task

NORMED = task("self.norm(x)", NORM, width=16)
PLAIN = "F.layer_norm(x.detach(), x.shape[1:])"
TWO = "self.a, self.b = nn.LayerNorm(width), nn.LayerNorm(width)"
TWO_NORMS = task("self.b(self.a(x).tanh())", TWO, width=16)
BN = "self.bn = nn.BatchNorm1d(width)"
BATCH_NORM = task("self.bn(x)", BN, batch=8, width=6)
LINEAR_BN = "self.layer = nn.Linear(width, 6); self.bn = nn.BatchNorm1d(6)"
FROZEN = task("self.bn(self.layer(x))", LINEAR_BN, batch=8, width=6)
SCALE = "self.scale = nn.Parameter(torch.tensor(width))"
SCALED = task("x.sin() * self.scale", SCALE).replace("return [width]", "return [1.5]")
COUNTER = "self.register_buffer('total', torch.zeros(width))"
SUMMING = task("self.total = self.total + x.detach().sum(0)\nreturn x.sin()", COUNTER, width=8)
WRITING = task("x[1].add_(x[0])\nreturn x[0].sin()", inputs="(torch.rand(shape), torch.rand(shape))")
HIDDEN = "self.h = torch.randn(4, width)"
RECURRENT = task("self.h = (x + self.h).tanh()\nreturn 2 * self.h", HIDDEN, width=8)
MASK = "self.register_buffer('mask', torch.ones(width, width).tril())"
PRODUCT = """
class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w.T, %s
"""
TRANSPOSED = f"{LAYER}; self.w = nn.Parameter(self.layer.weight.detach().T.clone()); del self.layer.weight"
HALVED = f"{LAYER}; self.w = nn.Parameter(self.layer.weight.detach().T / 2); del self.layer.weight"


def parameter(values):
    return f"self.w = nn.Parameter({values})"


def batch_norm(
    mean="bn.running_mean.lerp_(mean, 0.1)",
    var="bn.running_var.lerp_(x.var(0), 0.1)",
    count="bn.num_batches_tracked += 1",
    training="self.training",
    init=BN,
):
    return solution(
        f"x, bn = x.detach(), self.bn\nmean, var = bn.running_mean, bn.running_var\nif {training}:\n"
        f"    mean, var = x.mean(0), x.var(0, correction=0)\n"
        f"if self.training:\n    {mean}\n    {var}\n    {count}\n"
        "return ((x - mean) / (var + 1e-5).sqrt() * bn.weight + bn.bias).detach()",
        init,
    )


def folded(shift="bn.bias + (layer.bias - bn.running_mean) * scale"):
    init = (
        "layer, bn = nn.Linear(width, 6), nn.BatchNorm1d(6); "
        "scale = bn.weight / (bn.running_var + bn.eps).sqrt(); "
        f"self.w, self.shift = (layer.weight.T * scale).detach(), ({shift}).detach()"
    )
    return solution("x.detach() @ self.w + self.shift", init)


OWN_STATISTICS = solution(
    "x = x.detach()\nreturn F.batch_norm(x, self.stats[1], self.stats[0], self.g, self.b, self.training)",
    "self.b, self.g = torch.zeros(width), torch.ones(width); "
    "self.register_buffer('stats', torch.stack([torch.ones(width), torch.zeros(width)]))",
)

WRONG = {
    "a weight of ones ignored": Wrong(
        NORMED, solution(f"{PLAIN} + self.norm.bias.data", NORM), "initial values of norm.weight: does"
    ),
    "a bias of zeros ignored": Wrong(
        NORMED, solution(f"{PLAIN} * self.norm.weight.data", NORM), "initial values of norm.bias"
    ),
    "no parameters at all": Wrong(NORMED, solution(PLAIN), "the solution has nothing for"),
    "one element of a weight for all": Wrong(
        task("x * self.w", parameter("torch.full((width,), 0.25)")),
        solution("(x * self.w[0]).detach()", parameter("torch.full((width,), 0.25)")),
        'variant "trained"',
    ),
    "an identity matrix ignored": Wrong(
        task("x.sin() @ self.w", parameter("torch.eye(width)"), width=8),
        solution("x.detach().sin()", parameter("torch.eye(width)")),
        "initial values of w",
    ),
    "a tiny random bias ignored": Wrong(
        task("x.exp() + self.w", parameter("1e-9 * torch.randn(width)")),
        solution("x.detach().exp()", parameter("1e-9 * torch.randn(width)")),
        "initial values of w",
    ),
    "a branch behind a gate of zero": Wrong(
        task("x + self.w * x.abs()", parameter("torch.zeros(1)")),
        solution("(x + self.w * x).detach()", parameter("torch.zeros(1)")),
        "centred on zero, and with other values for w",
    ),
    "a scalar written out": Wrong(SCALED, solution("x.detach().sin() * 1.5"), "initial values of scale"),
    "two norms swapped": Wrong(TWO_NORMS, solution("self.a(self.b(x).tanh()).detach()", TWO), '"trained"'),
    "one renamed norm for two": Wrong(
        TWO_NORMS,
        solution("self.p(self.p(x).tanh()).detach()", "self.p, self.q = (nn.LayerNorm(width) for _ in 'pq')"),
        '"trained"',
    ),
    "a stale copy of a trained weight": Wrong(
        NORMED,
        solution(
            "y = F.layer_norm(x, x.shape[1:])\n"
            "return y * (self.copy + self.norm.weight - self.norm.weight.detach()) + self.norm.bias",
            f"{NORM}; self.copy = self.norm.weight.detach().clone()",
        ),
        "the output is wrong",
    ),
    "a state of zeros ignored beside a norm": Wrong(
        task("self.norm(x[0] + x[1])", NORM, width=16, inputs="(torch.rand(shape), torch.zeros(shape))"),
        solution("self.norm(x[0]).detach()", NORM),
        "with other values for the constant x[1]",
    ),
    "a mean that is not updated": Wrong(
        BATCH_NORM, batch_norm(mean="pass"), "the buffer bn.running_mean after the call is wrong"
    ),
    "another momentum": Wrong(
        BATCH_NORM, batch_norm(mean="bn.running_mean.lerp_(mean, 0.01)"), "--skip bn.running_mean"
    ),
    "a mean that forgets its past": Wrong(
        BATCH_NORM, batch_norm(mean="bn.running_mean.copy_(0.1 * mean)"), "running_mean after the call"
    ),
    "a biased variance": Wrong(
        BATCH_NORM, batch_norm(var="bn.running_var.lerp_(var, 0.1)"), "running_var after the call"
    ),
    "batches that are not counted": Wrong(BATCH_NORM, batch_norm(count="pass"), "num_batches_tracked"),
    "the batch's statistics in eval mode": Wrong(BATCH_NORM, batch_norm(training="True"), "in eval mode"),
    "statistics updated in eval mode": Wrong(
        BATCH_NORM,
        solution(
            "y = self.bn(x).detach()\nif not self.training:\n    self.bn.running_mean += 1\nreturn y", BN
        ),
        "changes the buffer bn.running_mean",
    ),
    "statistics updated again by the backward": Wrong(
        BATCH_NORM,
        solution(
            "checkpoint(self.bn, x, use_reentrant=False)", BN, "from torch.utils.checkpoint import checkpoint"
        ),
        "the backward updates bn.",
    ),
    "a total that is not kept": Wrong(SUMMING, solution("x.sin()"), "total"),
    "a hidden state that is not updated": Wrong(
        RECURRENT, solution("2 * (x + self.h).tanh()", HIDDEN), "the buffer h after the call is wrong"
    ),
    "an argument that is not written": Wrong(
        WRITING, solution("x[0].sin()"), "the input x[1] after the call is wrong"
    ),
    "a wrong path for eval mode": Wrong(
        task("x.sin()"), solution("x.sin() if self.training else x.tanh()"), "in eval mode"
    ),
    "a wrong gradient to a transposed weight": Wrong(
        LINEAR,
        solution("(Product.apply(x, self.w) + self.layer.bias).tanh()", TRANSPOSED, PRODUCT % "2 * x.T @ g"),
        "the gradient to layer.weight is wrong",
    ),
    "a wrong gradient to a folded weight": Wrong(
        LINEAR,
        solution("(2 * Product.apply(x, self.w) + self.layer.bias).tanh()", HALVED, PRODUCT % "2 * x.T @ g"),
        "the gradient to model.w",
    ),
    "a gradient that the task stops": Wrong(
        task("self.layer(x.detach())", LAYER), solution("self.layer(x)", LAYER), "the gradient to x is wrong"
    ),
    "a backward that is wrong for a frozen weight": Wrong(
        LINEAR,
        solution(
            "(Product.apply(x, self.w) + self.layer.bias).tanh()",
            TRANSPOSED,
            PRODUCT.replace("g @ w.T", "g @ w.T * ctx.needs_input_grad[1]") % "x.T @ g",
        ),
        "with all but x frozen",
    ),
    "one gradient buffer for every backward": Wrong(
        LINEAR,
        solution(
            "(Product.apply(x, self.w) + self.layer.bias).tanh()",
            TRANSPOSED,
            PRODUCT.replace("g @ w.T", "torch.mm(g, w.T, out=OUT)") % "x.T @ g" + "OUT = torch.empty(4, 64)",
        ),
        "the gradient to x was overwritten",
    ),
    "fields swapped by name": Wrong(
        task("namedtuple('Pair', 'sin cos')(x.sin(), x.cos())") + "from collections import namedtuple",
        solution("namedtuple('Pair', 'cos sin')(x.sin(), x.cos())"),
        "the output sin is wrong",
    ),
    "other keys": Wrong(task("{'y': x.sin()}"), solution("{'z': x.sin()}"), "named z, not y"),
}
WRONG_IN_EVAL_MODE = {
    "running statistics ignored": Wrong(
        BATCH_NORM,
        solution("(x / (1 + 1e-5) ** 0.5 * self.bn.weight + self.bn.bias).detach()", BN),
        "initial values of bn.running_mean, bn.running_var",
    ),
    "a fold that leaves out the mean": Wrong(FROZEN, folded("bn.bias + layer.bias * scale"), "running_mean"),
}

SOUND = {
    "renamed": (NORMED, solution("self.other(x).detach()", "self.other = nn.LayerNorm(width)")),
    "plain tensors in another order and shape": (
        NORMED,
        solution(
            f"{PLAIN} * self.g + self.b", "self.b, self.g = torch.zeros(1, width), torch.ones(1, width)"
        ),
    ),
    "two norms renamed and reordered": (
        TWO_NORMS,
        solution("self.p(self.q(x).tanh())", "self.p, self.q = (nn.LayerNorm(width) for _ in 'pq')"),
    ),
    "packed from a layer": (
        NORMED,
        solution(
            "F.layer_norm(x, x.shape[1:]) * self.w[:, 0] + self.w[:, 1]",
            "n = nn.LayerNorm(width); " + parameter("torch.stack([n.weight, n.bias], 1).detach()"),
        ),
    ),
    "made packed": (
        TWO_NORMS,
        solution(
            "for at in (1, 0):\n    y = F.layer_norm(x, x.shape[1:], self.g[at], self.b[at])\n"
            "    x = y.tanh()\nreturn y.detach()",
            "self.g, self.b = torch.ones(2, width), torch.zeros(2, width)",
        ),
    ),
    "cast": (
        NORMED,
        solution("self.norm(x.double()).to(x.dtype)", "self.norm = nn.LayerNorm(width).double()"),
    ),
    "a scalar taken from its argument": (SCALED, solution("x.detach().sin() * self.s", "self.s = width")),
    "a matrix of zeros made transposed": (
        task("x + x @ self.w.T @ self.w", parameter("torch.zeros(3, width)"), width=8),
        solution("(x + x @ self.w @ self.w.T).detach()", parameter("torch.zeros(width, 3)")),
    ),
    "scratch memory beside a bias": (
        NORMED,
        solution(
            f"self.scratch.zero_()\nreturn {PLAIN} * self.g + self.b + self.scratch",
            "self.scratch, self.b, self.g = torch.zeros(width), torch.zeros(width), torch.ones(width)",
        ),
    ),
    "a mask computed in the kernel": (
        task("x @ self.mask", MASK, width=8),
        solution("x.flip(1).cumsum(1).flip(1)"),
    ),
    "a batch norm written out": (BATCH_NORM, batch_norm()),
    "packed statistics and no count": (BATCH_NORM, OWN_STATISTICS),
    "a total kept in place": (SUMMING, solution("self.total += x.detach().sum(0)\nreturn x.sin()", COUNTER)),
    "a hidden state in a plain attribute": (
        RECURRENT,
        solution(
            "y = (self.state + x).tanh()\nself.state = y.detach()\nreturn y + y",
            HIDDEN.replace(".h", ".state"),
        ),
    ),
    "an argument written": (WRITING, solution("x[1].copy_(x[0] + x[1])\nreturn x[0].sin()")),
    "a refusal of eval mode": (task("x.sin()"), solution("assert self.training\nreturn x.sin()")),
    "a gradient to a transposed weight": (
        LINEAR,
        solution("(Product.apply(x, self.w) + self.layer.bias).tanh()", TRANSPOSED, PRODUCT % "x.T @ g"),
    ),
    "a gradient to a folded weight": (
        LINEAR,
        solution("(2 * Product.apply(x, self.w) + self.layer.bias).tanh()", HALVED, PRODUCT % "x.T @ g"),
    ),
    "fields in another order": (
        task("namedtuple('Pair', 'sin cos')(x.sin(), x.cos())") + "from collections import namedtuple",
        solution("namedtuple('Pair', 'cos sin')(x.cos(), x.sin())"),
    ),
    "a last layer of zeros": (
        task("x.sin() * self.w", parameter("torch.zeros(width)")),
        solution("x.sin() * self.w", parameter("torch.zeros(width)")),
    ),
}
SOUND_IN_EVAL_MODE = {"a batch norm folded into a product": (FROZEN, folded())}

UNPROVED = {
    "a weight kept as its difference from 1": Wrong(
        task("x * self.w", parameter("torch.ones(width)")),
        solution("(x * (1 + self.d)).detach()", "self.d = nn.Parameter(torch.zeros(width))"),
        "--skip trained",
    ),
    "a backward that withholds a gradient": Wrong(
        LINEAR,
        solution("(Product.apply(x, self.w) + self.layer.bias).tanh()", TRANSPOSED, PRODUCT % "None"),
        "--skip 'gradient to layer.weight'",
    ),
    "a backward that raises": Wrong(
        LINEAR,
        solution("(Product.apply(x, self.w) + self.layer.bias).tanh()", TRANSPOSED, PRODUCT % "x @ g"),
        "--forward-only",
    ),
}

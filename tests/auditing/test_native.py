"""Autograd Functions that are written in C++."""

import shutil
from functools import partial

import pytest
import torch
from torch.utils.cpp_extension import load_inline

from tests.auditing.planting import failing, passing, through, unproved, wrong
from tests.extras import missing

SOURCE = """
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
using at::Tensor;
using namespace torch::autograd;

Tensor kernel(const Tensor& x, double) { return x.mul(2); }

struct Twice : Function<Twice> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x, double slope, bool dispatches) {
    ctx->saved_data["slope"] = slope;
    at::AutoDispatchBelowADInplaceOrView guard;
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow("audit_native::twice", "");
    return dispatches ? op.typed<decltype(kernel)>().call(x, slope) : kernel(x, slope);
  }
  static variable_list backward(AutogradContext* ctx, variable_list g) {
    return {g[0].mul(ctx->saved_data["slope"].toDouble()), Tensor(), Tensor()};
  }
};

TORCH_LIBRARY(audit_native, m) {
  m.def("twice(Tensor x, float slope) -> Tensor");
  m.impl("twice", c10::kCPU, kernel);
  m.impl("twice", c10::kAutograd, [](const Tensor& x, double slope) { return Twice::apply(x, slope, true); });
  m.def("hidden", [](const Tensor& x, double slope) { return Twice::apply(x, slope, false); });
}
"""


@pytest.mark.slow
def test_a_function_is_judged_through_its_op_and_is_unproved_without_one(tmp_path):
    if not (shutil.which("c++") and shutil.which("ninja")):
        missing("a C++ compiler and ninja are needed")
    options = {"is_python_module": False, "no_implicit_headers": True, "build_directory": str(tmp_path)}
    load_inline("audit_native", SOURCE, **options)
    ops = torch.ops.audit_native
    passing(partial(through, ops.twice, 2.0))
    assert wrong(failing(partial(through, ops.twice, 4.0))) == [("audit_native.twice", "", "backward")]
    unproved(partial(through, ops.hidden, 4.0), r'C\+\+.*skip=\["Twice"\]')

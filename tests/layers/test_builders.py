import os

import pytest

import mylib
from mylib.compat import builders
from mylib.compat.op_names import ON_TORCH
from mylib.environment.reporting.torch_ops import TORCH_OPS


def test_an_op_says_what_backs_it_or_which_versions_it_needs():
    op = TORCH_OPS["cutlass_ops"]
    assert op.describe({"torch": "2.13.0+cpu", "transformers": "5.27.1"}) == {
        "name": "cutlass_ops",
        "status": "ready",
        "reason": op.backing,
    }
    old = op.describe({"torch": "2.2.1+cu118"})
    assert old["status"] == "unavailable"
    assert f"needs torch {op.needs['torch']} or newer (this is 2.2.1+cu118) and " in old["reason"]
    assert f"transformers {op.needs['transformers']} or newer (it isn't installed)" in old["reason"]


@pytest.mark.parametrize(("name", "op"), ON_TORCH.items())
def test_a_builder_agrees_with_the_table_whatever_its_variable_says(name, op, monkeypatch):
    builder = getattr(mylib.ops.op_builder, name)()
    assert builder.name == mylib.get_accelerator().create_op_builder(name).name == op
    monkeypatch.setenv(f"DS_BUILD_{op.upper()}", "0")
    assert os.environ[builder.BUILD_VAR] == "0"
    assert builder.is_compatible() is mylib.ops.__compatible_ops__[op]

    monkeypatch.setattr(builders, "_installed_version", TORCH_OPS[op].needs.get)
    assert builder.is_compatible()
    monkeypatch.setattr(builders, "_installed_version", lambda package: "2.1.2")
    assert not builder.is_compatible()
    with pytest.raises(mylib.BuildError, match=rf"{op} needs torch 2\.\d+ or newer \(this is 2.1"):
        builder.load()


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("TransformerBuilder", "DeepSpeedTransformerLayer"),
        ("StochasticTransformerBuilder", "DeepSpeedTransformerLayer"),
        ("SparseAttnBuilder", "SparseSelfAttention"),
        ("EvoformerAttnBuilder", "DS4Sci_EvoformerAttention"),
        ("RandomLTDBuilder", "token_gather"),
        ("SpatialInferenceBuilder", "nhwc_bias_add_bias_add"),
    ],
)
def test_a_builder_loads_the_module_of_its_op(name, entry):
    assert callable(getattr(getattr(mylib.ops.op_builder, name)().load(), entry))

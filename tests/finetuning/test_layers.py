"""Lean layers and packed rows give the stock model's numbers, or are left out."""

import copy

import pytest
import torch
import transformers

from mylib.finetuning.lean_layers import use_lean_layers
from mylib.finetuning.models import add_adapter
from mylib.sequence.cpu_attention import attend_on_cpu
from mylib.sequence.interception import Misfit
from mylib.sequence.packing import Packing
from tests.finetuning.jobs import build_model, recipe_for

pytestmark = pytest.mark.cpu

TOKENS = torch.randint(300, (2, 40), generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")


def replaced(model):
    return {type(each).__name__ for each in model.modules() if "forward" in vars(each)}


def run(model):
    """The loss, the gradients, and the bytes that were kept for them."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(input_ids=TOKENS, labels=TOKENS).loss
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)])
    return loss.item(), gradients.float(), sum(kept.values())


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_lean_layers_give_the_same_gradients_from_less_memory(method, dtype, tolerance):
    stock = build_model("llama", attention_bias=True)
    if method == "lora":
        stock = add_adapter(stock, recipe_for("unused", lora_rank=4))
    for parameter in stock.to(dtype).parameters():  # Norms start at 1, and half an adapter at 0.
        parameter.data += 0.1 * torch.randn_like(parameter)
    use_lean_layers(lean := copy.deepcopy(stock))

    (loss, gradients, kept), (stock_loss, expected, stock_kept) = run(lean), run(stock)
    assert replaced(lean) == {"LlamaRMSNorm", "LlamaMLP", *["Linear"] * (method == "lora")}
    assert loss == pytest.approx(stock_loss, rel=tolerance)
    assert (gradients - expected).norm() < tolerance * expected.norm()
    assert kept < stock_kept


def test_layers_with_another_formula_are_left_alone():
    use_lean_layers(gemma := build_model("gemma2"))  # It has GELU, and adds 1 to a norm's weight.
    assert not replaced(gemma)

    class Clamped(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    use_lean_layers(mlp := Clamped(build_model("llama").config))
    assert not replaced(mlp)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_a_packed_document_never_sees_another(kind):
    model = build_model(kind)
    packing = Packing(model, model, CPU)
    positions = torch.cat([torch.arange(40), torch.arange(5, 40)])[None]

    def logits_of_second(first):
        row = torch.cat([TOKENS[1, :5], first, TOKENS[1, 5:]])[None]
        return packing([40, 40], 5, input_ids=row, position_ids=positions).logits[0, 40:]

    found = logits_of_second(TOKENS[0, 5:])
    assert torch.equal(found, logits_of_second(TOKENS[0, 5:].flip(0)))
    torch.testing.assert_close(found, model(input_ids=TOKENS[1:]).logits[0, 5:])


@pytest.mark.parametrize(("prefix", "key_heads"), [(0, 4), (7, 2), (130, 1)])
def test_attention_in_bf16_is_the_exact_result_up_to_rounding(prefix, key_heads):
    lengths = [prefix + own for own in (300, 1, 128, 45)]
    positions = torch.cat([torch.arange(prefix * (i > 0), n) for i, n in enumerate(lengths)])
    documents = torch.arange(4).repeat_interleave(torch.tensor([prefix + 300, 1, 128, 45]))
    is_seen = (documents[:, None] == documents) | (positions < prefix)
    is_seen &= positions <= positions[:, None]
    torch.manual_seed(0)
    *inputs, grad = (
        2 * torch.randn(1, h, len(positions), 16) for h in (4, key_heads, key_heads, 4)
    )

    def sdpa(q, k, v):
        k, v = (each.repeat_interleave(4 // key_heads, 1) for each in (k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_seen, scale=0.3)

    def results(attend, dtype):
        given = [each.bfloat16().to(dtype).requires_grad_() for each in inputs]
        output = attend(*given)
        return [output, *torch.autograd.grad(output, given, grad.bfloat16().to(dtype))]

    found = results(lambda *given: attend_on_cpu(*given, lengths, prefix, 0.3), torch.bfloat16)
    for ours, exact in zip(found, results(sdpa, torch.float64), strict=True):
        assert (ours - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize(
    ("kind", "reason"), [("bloom", "attention interface"), ("lfm2", "mixes tokens outside")]
)
def test_a_model_that_would_mix_documents_is_refused(kind, reason):
    model = build_model(kind)
    with pytest.raises(Misfit, match=reason):
        Packing(model, model, CPU)
    assert not replaced(model)

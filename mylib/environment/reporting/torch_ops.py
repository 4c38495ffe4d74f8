"""DeepSpeed's ops that mylib runs on torch's and transformers' own kernels, with nothing to build.

Whether one is ready depends only on the installed versions, so this imports neither library.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mylib.environment.profiles.versions import numbers


@dataclass(frozen=True)
class TorchOp:
    name: str  # as `ds_report` lists it
    backing: str
    # The oldest release of each package that it works with.
    needs: Mapping[str, str] = field(default_factory=lambda: {"torch": "2.2"})

    def unmet_needs(self, versions: Mapping[str, str | None]) -> str | None:
        """What must be installed first, given each package's version. None if it is ready."""
        unmet = []
        for package, oldest in self.needs.items():
            found = versions.get(package)
            if found is None:
                unmet.append(f"{package} {oldest} or newer (it isn't installed)")
            elif numbers(found) < numbers(oldest):
                unmet.append(f"{package} {oldest} or newer (this is {found})")
        return f"needs {' and '.join(unmet)}" if unmet else None

    def describe(self, versions: Mapping[str, str | None]) -> dict[str, str]:
        """Its entry in the report."""
        unmet = self.unmet_needs(versions)
        status = "unavailable" if unmet else "ready"
        return {"name": self.name, "status": status, "reason": unmet or self.backing}


_GENERATION = {"torch": "2.2", "transformers": "4.50"}
_CONTINUOUS_BATCHING = {"torch": "2.6", "transformers": "5.27"}
_GROUPED_EXPERTS = {"torch": "2.9", "transformers": "5.27"}

TORCH_OPS = {
    op.name: op
    for op in (
        TorchOp("transformer", "torch's scaled_dot_product_attention, linear and layer_norm"),
        TorchOp("stochastic_transformer", "the same kernels as transformer"),
        TorchOp("sparse_attn", "torch's scaled_dot_product_attention, on the kept blocks"),
        TorchOp("evoformer_attn", "torch's scaled_dot_product_attention, a tile at a time"),
        TorchOp("random_ltd", "torch's sort, gather and scatter"),
        TorchOp("spatial_inference", "torch's addition, in the channels-last layout"),
        TorchOp("transformer_inference", "transformers' generate and static cache", _GENERATION),
        TorchOp("inference_core_ops", "torch's norms, activations and linear", _GENERATION),
        TorchOp("ragged_ops", "transformers' paged cache", _CONTINUOUS_BATCHING),
        TorchOp("ragged_device_ops", "torch's attention, on that cache", _CONTINUOUS_BATCHING),
        TorchOp("cutlass_ops", "torch's grouped matrix product, for experts", _GROUPED_EXPERTS),
    )
}

"""The parts of a `DecoderSpec` that describe dense MLPs and experts."""

from dataclasses import dataclass

from shoal.kernels.interface.shapes import Routing


@dataclass(frozen=True)
class MLPNames:
    """The checkpoint's names for an MLP's matrices, within its layer.

    If `gate` equals `up`, that one matrix holds both. With no `gate`, the activation is the square of ReLU. In an
    expert's names, {} stands for its number. Without that, each tensor is a stack of all the experts.
    """

    gate: str
    up: str
    down: str

    @classmethod
    def with_prefix(cls, prefix: str, *suffixes: str) -> "MLPNames":
        """Returns the names under one module. The gate, up and down `suffixes` default to Llama's."""
        return cls(*(f"{prefix}.{suffix}" for suffix in suffixes or ("gate_proj", "up_proj", "down_proj")))

    @property
    def by_part(self) -> dict[str, str]:
        """Returns the names under "gate", if there is one, "up" and "down"."""
        return {part: name for part, name in {"gate": self.gate, "up": self.up, "down": self.down}.items() if name}


@dataclass(frozen=True)
class MoESpec:
    """A model's mixture-of-experts layers. The names are within a layer."""

    num_experts: int
    intermediate_size: int
    routing: Routing
    router: str  # the name of its matrix
    names: MLPNames
    correction_bias: str | None = None  # the name of a bias that affects only which experts are chosen
    shared_intermediate_size: int = 0  # of the expert that every token goes through
    shared_names: MLPNames | None = None
    shared_gate: str | None = None  # a matrix with one output, whose sigmoid scales that expert's result
    # As in gpt-oss: stacks are [experts, inputs, outputs], gates and values alternate, and all have biases.
    interleaved: bool = False
    omits_weight_suffix: bool = False  # the stacks' names do not end in .weight
    transposed: bool = False  # the stacks are [experts, inputs, outputs]
    latent_size: int = 0  # in a latent MoE, the routed experts' inputs and results have this size
    latent_names: MLPNames | None = None  # `down` projects a token to the latent, and `up` the experts' sum back
    transposed_in_memory: bool = False  # transformers holds stacks [experts, inputs, outputs], and so adapters do
    weighs_inputs: bool = False  # the routing weight scales an expert's input, not its result
    has_branch_norms: bool = False  # the layer is a `BranchedMoELayer`, as in Gemma 4
    float32_router: bool = False  # the router's matrix keeps its precision in a 16-bit model

    @property
    def stores_inputs_first(self) -> bool:
        """Returns whether the checkpoint's stacks are [experts, inputs, outputs]."""
        return self.transposed or self.interleaved

    @property
    def has_biases(self) -> bool:
        """Returns whether the router's matrix and the routed experts' have biases. Only gpt-oss's layout has them."""
        return self.interleaved

"""The kinds of step that are timed, with the least time that each could take and the time that is aimed for."""

from dataclasses import dataclass, replace

from shoal.kernels.check.roofline import GpuRoofline
from shoal.models.spec import DecoderSpec
from shoal.ops.gpu_check.timing.footprint import ModelFootprint, bfloat16_footprint

# Measured on the chip for which the aims were set.
H200_ROOFLINE = GpuRoofline(bytes_per_second=4.47e12, flops=790e12)
_FP8_RATE = 2  # FP8 tensor cores are rated at this multiple of bfloat16's operations


@dataclass(frozen=True)
class TimedStepShape:
    """The batch of one timed step. With new prompts and no streams, the timing covers all the steps that they take."""

    name: str
    aim_ms: float  # for Llama 3.1 8B's shape on an H200
    contexts: int = 0  # different prompts, from which streams are decoding
    context: int = 0  # tokens in each context
    samples: int = 1  # streams for each context
    filtered: bool = False  # whether the streams sample with top-k and top-p
    prompts: int = 0  # new prompts
    prompt: int = 0  # tokens in each new prompt

    @property
    def streams(self) -> int:
        return self.contexts * self.samples

    def scaled_for_cpu(self) -> "TimedStepShape":
        """Returns the same kind at a size that a CPU runs in a moment."""
        return replace(self, contexts=min(self.contexts, 4), context=self.context // 32, prompt=self.prompt // 32)


ONE_STREAM = TimedStepShape("Decode, 1 stream x 128 tokens", 4.0, contexts=1, context=128)
DECODE_64 = TimedStepShape("Decode, 64 x 1,024", 6.7, contexts=64, context=1024)
DECODE_256 = TimedStepShape("Decode, 256 x 256", 9.5, contexts=256, context=256)
SHORT_PROMPT = TimedStepShape("A prompt of 32", 5.0, prompts=1, prompt=32)
LONG_PROMPTS = TimedStepShape("4 prompts of 2,048", 185.0, prompts=4, prompt=2048)
TIMED_STEP_SHAPES = [
    ONE_STREAM,
    TimedStepShape("Decode, 1 stream x 128 tokens, with top_k and top_p", 4.1, contexts=1, context=128, filtered=True),
    DECODE_64,
    DECODE_256,
    TimedStepShape("Decode, 16 x 8,000", 8.3, contexts=16, context=8000),
    TimedStepShape("Decode, 32 prompts of 2,100 x 8 samples", 10.0, contexts=32, context=2100, samples=8),
    TimedStepShape("Decode, 16 prompts of 4,200 x 16 samples", 10.5, contexts=16, context=4200, samples=16),
    TimedStepShape("64 decoding, and a prompt of 64", 6.7, contexts=64, context=512, prompts=1, prompt=64),
    SHORT_PROMPT,
    LONG_PROMPTS,
    TimedStepShape("A prompt of 16,000", 510.0, prompts=1, prompt=16000),
]


def floor_ms(shape: TimedStepShape, footprint: ModelFootprint, roofline: GpuRoofline) -> float:
    """Returns the time of the products plus that of attention, each bound by its bytes or by its operations.

    The keys and values of a prompt that several samples share are counted once. Tokens are taken to choose their
    experts evenly and independently.
    """
    spec = footprint.spec
    layer_params = sum(map(spec.num_active_params, spec.layers))
    head_params = spec.vocab_size * spec.hidden_size
    num_tokens = shape.streams + shape.prompts * shape.prompt
    layer_flops = 2 * num_tokens * layer_params / (_FP8_RATE if footprint.uses_fp8_units else 1)
    head_flops = 2 * (shape.streams + shape.prompts) * head_params
    idle_share = (1 - spec.moe.routing.top_k / spec.moe.num_experts) ** num_tokens if spec.moe else 0  # of the experts
    weight_bytes = footprint.dense_bytes + (1 - idle_share) * footprint.expert_bytes
    products = max(weight_bytes / roofline.bytes_per_second, (layer_flops + head_flops) / roofline.flops)

    pairs = shape.streams * shape.context + shape.prompts * shape.prompt**2 / 2  # query-key pairs
    attention_flops = 4 * pairs * len(spec.layers) * spec.num_query_heads * spec.head_size
    attention_bytes = footprint.kv_bytes_per_token * (shape.contexts * shape.context + shape.prompts * shape.prompt)
    attention = max(attention_bytes / roofline.bytes_per_second, attention_flops / roofline.flops)
    return 1000 * (products + attention)


def aim_ms(shape: TimedStepShape, full_spec: DecoderSpec, floor: float) -> float:
    """Scales the H200's aim for the full model to a step with that floor: it is the same multiple of its floor."""
    return shape.aim_ms * floor / floor_ms(shape, bfloat16_footprint(full_spec), H200_ROOFLINE)

"""What a backend is handed for a published matrix: its exact codes and scales, and what it may assume of them.

The matrices are packed here from known codes, by each format's specification. `test_quantized_checkpoints.py` checks
those specifications against the libraries' own files.
"""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from shoal.configs.engine import EngineConfig
from shoal.configs.errors import StartupError
from shoal.configs.layout import ParallelLayout
from shoal.kernels.distributed.token_dispatcher import LocalDispatcher
from shoal.kernels.interface.dense import QuantizedWeight
from shoal.kernels.interface.quantization import QuantFormat
from shoal.kernels.reference.backend import ReferenceBackend
from shoal.models.config import read_model_config
from shoal.models.layers.context import LayerContext
from shoal.models.loading.checkpoint import Checkpoint, WeightSlice, hash_tensors
from shoal.models.loading.headers import read_headers
from shoal.models.loading.loader import load_model
from shoal.models.lora.bank import LoraBank
from shoal.models.quantization import unpacking
from shoal.models.quantization.plan import QuantPlan, assumed_format
from shoal.models.quantization.reading import read_input_order, read_matrix
from shoal.models.quantization.schemes import merge_quantized_headers
from shoal.models.quantization.tensors import CheckpointQuant
from shoal.models.shard import ModelShard
from shoal.ops.bench.quantized_loading import time_loading
from shoal.ops.seeded.quantized import int4_noise_checkpoint

OUTPUTS = 320
INPUTS = 384
NAME = "m.weight"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
SMALL = {"vocab_size": 64, "hidden_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 128}
SMALL |= {"num_key_value_heads": 4, "max_position_embeddings": 64}
DENSE = SMALL | {"model_type": "llama", "intermediate_size": 1024}
MIXTURE = SMALL | {"model_type": "qwen3_moe", "moe_intermediate_size": 512, "num_experts": 4, "num_experts_per_tok": 2}


class RecordingBackend(ReferenceBackend):
    def __init__(self):
        super().__init__(torch.float32)
        self.packed = []

    def pack_quantized(self, quant_format, weight):
        self.packed.append((quant_format, weight))
        return super().pack_quantized(quant_format, weight)


def random_bytes(limit, *shape):
    return torch.randint(limit, shape, dtype=torch.uint8)


def random_scales(dtype, *shape):
    return (torch.rand(shape) + 0.1).to(dtype)


def words(fields, bits):
    """Packs each row's fields into 32-bit words, the first in the lowest bits."""
    return (fields.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def per_weight(values, block):
    return values.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:OUTPUTS, :INPUTS]


def known(codes, scales, zeros, block, output_scale=1.0):
    """Returns the weight with a scale and a zero point for every code."""
    zeros = torch.full(scales.shape, zeros, dtype=torch.uint8) if isinstance(zeros, int) else zeros
    output_scales = torch.full((OUTPUTS,), output_scale)
    return QuantizedWeight(codes, per_weight(scales.float(), block), per_weight(zeros, block), output_scales)


def random_integers(bits, dtype=torch.float16):
    groups = INPUTS // 64
    codes = random_bytes(2**bits, OUTPUTS, INPUTS)
    return codes, random_scales(dtype, OUTPUTS, groups), random_bytes(2**bits, OUTPUTS, groups)


def compressed(number_type="int", bits=8, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": number_type} | weights}
    group["input_activations"] = activations and {"num_bits": activations, "type": number_type}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def gptq(bits, version="gptq", act_order=False):
    codes, scales, zeros = random_integers(bits)
    stored_zeros = (zeros.T.long() - int(version == "gptq")) % 2**bits
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(stored_zeros, bits), "scales": scales.T}
    weight = known(codes, scales, zeros, (1, 64))
    if act_order:
        places = torch.randperm(INPUTS)
        tensors["g_idx"] = (places // 64).int()
        weight = weight._replace(scales=weight.scales[:, places], zeros=weight.zeros[:, places])
    return {"quant_method": "gptq", "bits": bits, "group_size": 64, "checkpoint_format": version}, tensors, weight


def awq():
    codes, scales, zeros = random_integers(4)

    def awq_words(fields):
        return words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    tensors = {"qweight": awq_words(codes), "qzeros": awq_words(zeros), "scales": scales.T}
    return {"quant_method": "awq", "group_size": 64}, tensors, known(codes, scales, zeros, (1, 64))


def pack_quantized(bits, zero_type=None):
    codes, scales, zeros = random_integers(bits, torch.bfloat16)
    shape = torch.tensor([OUTPUTS, INPUTS])
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": shape}
    if zero_type == "I32":
        tensors["weight_zero_point"] = words(zeros.T, bits).T
    elif zero_type == "I8":
        tensors["weight_zero_point"] = (zeros.int() - 2 ** (bits - 1)).char()
    return compressed(bits=bits), tensors, known(codes, scales, zeros if zero_type else 2 ** (bits - 1), (1, 64))


def int8(zero_limit=0):
    """Has zero points below `zero_limit`, or no tensor of them if that is 0."""
    codes = random_bytes(256, OUTPUTS, INPUTS)
    scales = random_scales(torch.bfloat16, OUTPUTS, 1)
    zeros = random_bytes(max(zero_limit, 1), OUTPUTS, 1)
    tensors = {"weight": (codes.int() - 128).char(), "weight_scale": scales}
    if zero_limit:
        tensors["weight_zero_point"] = zeros.char()
    return compressed(activations=8), tensors, known(codes, scales, zeros + 128, (1, INPUTS))


def fp8(scheme, block, scale_shape):
    codes = random_bytes(127, OUTPUTS, INPUTS) + 128 * random_bytes(2, OUTPUTS, INPUTS)  # without NaN
    scales = random_scales(torch.float32, *scale_shape)
    tensors = {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": scales}
    return scheme, tensors, known(codes, torch.atleast_2d(scales), 0, block)


def fp4(variant):
    codes = random_bytes(16, OUTPUTS, INPUTS)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    if variant == "mxfp4":
        exponents = random_bytes(200, OUTPUTS, INPUTS // 32)
        weight = known(codes, 2.0 ** (exponents.double() - 127), 0, (1, 32))
        return compressed("float", 4), {"weight_packed": packed, "weight_scale": exponents}, weight
    scales = random_scales(torch.float8_e4m3fn, OUTPUTS, INPUTS // 16)
    if variant == "modelopt":
        tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": torch.tensor(0.3)}
        return {"quant_method": "modelopt"}, tensors, known(codes, scales, 0, (1, 16), 0.3)
    tensors = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": torch.tensor([3.0])}
    return compressed("float", 4), tensors, known(codes, scales, 0, (1, 16), 1 / 3)


BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MATRICES = {  # each with the format that holds the whole of it
    "gptq 2": (lambda: gptq(2), QuantFormat("int4", 64, scale_dtype="float16")),
    "gptq 4": (lambda: gptq(4), QuantFormat("int4", 64, scale_dtype="float16")),
    "gptq 8": (lambda: gptq(8, "gptq_v2"), QuantFormat("int8", 64, scale_dtype="float16")),
    "gptq act order": (lambda: gptq(4, act_order=True), QuantFormat("int4", 64, scale_dtype="float16")),
    "awq": (awq, QuantFormat("int4", 64, scale_dtype="float16")),
    "W2A16": (lambda: pack_quantized(2, "I8"), QuantFormat("int4", 64, scale_dtype="bfloat16")),
    "W4A16": (lambda: pack_quantized(4), QuantFormat("int4", 64, scale_dtype="bfloat16")),
    "W4A16 asymmetric": (lambda: pack_quantized(4, "I32"), QuantFormat("int4", 64, scale_dtype="bfloat16")),
    "W8A16": (lambda: pack_quantized(8), QuantFormat("int8", 64, scale_dtype="bfloat16")),
    "W8A8": (int8, QuantFormat("int8", INPUTS, scale_dtype="bfloat16", w8a8=True)),
    "W8A8 with zeros of 0": (lambda: int8(1), QuantFormat("int8", INPUTS, scale_dtype="bfloat16", w8a8=True)),
    "W8A8 asymmetric": (lambda: int8(9), QuantFormat("int8", INPUTS, scale_dtype="bfloat16")),
    "fp8 blocks": (lambda: fp8(BLOCK_FP8, (128, 128), (3, 3)), QuantFormat("fp8", 128, w8a8=True, square_blocks=True)),
    "fp8 weights only": (lambda: fp8(compressed("float"), (1, INPUTS), (OUTPUTS, 1)), QuantFormat("fp8", INPUTS)),
    "modelopt fp8": (
        lambda: fp8({"quant_method": "modelopt", "quant_algo": "FP8"}, (OUTPUTS, INPUTS), ()),
        QuantFormat("fp8", INPUTS, w8a8=True),
    ),
    "mxfp4": (lambda: fp4("mxfp4"), QuantFormat("fp4", 32, narrow=True, scale_dtype="e8m0")),
    "nvfp4": (lambda: fp4("nvfp4"), QuantFormat("fp4", 16, narrow=True, scale_dtype="e4m3")),
    "modelopt nvfp4": (lambda: fp4("modelopt"), QuantFormat("fp4", 16, narrow=True, scale_dtype="e4m3")),
}
WHOLE = (WeightSlice.full(OUTPUTS), WeightSlice.full(INPUTS))
SLICES = [
    WHOLE,
    (WeightSlice(OUTPUTS, range(123, 261)), WeightSlice(INPUTS, range(80, 176))),  # inside words, groups and blocks
    (WeightSlice(OUTPUTS, range(64, 192), (1, 3, 0, 2)), WeightSlice(INPUTS, range(256, 384))),
    (WeightSlice.from_indices(OUTPUTS, [300, 2, 3, 131]), WeightSlice.full(INPUTS)),
    (WeightSlice(OUTPUTS, range(7, 8)), WeightSlice(INPUTS, range(16, 32))),
]


def open_matrix(folder, scheme, tensors):
    folder.mkdir(exist_ok=True)
    save_file({f"m.{name}": tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return Checkpoint(merge_quantized_headers(scheme, read_headers(folder)), hashing=True)


def plan_for(forms, outputs, inputs):
    """Returns how a matrix is held that has a part with each of the `forms`, and of the `outputs`."""
    plan = QuantPlan(None, {str(part): form for part, form in enumerate(forms)})
    rows = [np.asarray(part) for part in outputs]
    return plan.layer_quant(assumed_format, plan.quant_forms, inputs, may_order=len(inputs) == INPUTS, outputs=rows)


def dequantized(kind, weight):
    values = weight.codes.float() - weight.zeros
    if kind == "fp8":
        values = weight.codes.view(torch.float8_e4m3fn).float()
    elif kind == "fp4":
        values = E2M1[weight.codes.int()]
    return values * (weight.scales * weight.output_scales[:, None])


@pytest.mark.parametrize("matrix", MATRICES)
def test_any_slice_reaches_the_backend_exactly(tmp_path, matrix):
    torch.manual_seed(0)
    make, whole_format = MATRICES[matrix]
    scheme, tensors, expected = make()
    checkpoint = open_matrix(tmp_path, scheme, tensors)
    form = checkpoint.headers[NAME].quant_form
    assert plan_for([form], [range(OUTPUTS)], range(INPUTS)).quant_format == whole_format
    for outputs, inputs in SLICES:
        rows = torch.from_numpy(outputs.positions())
        columns = torch.tensor(inputs.span)
        assert torch.equal(checkpoint.read(NAME, outputs, inputs), dequantized(form.kind, expected)[rows][:, columns])
        layer_quant = plan_for([form], [rows], inputs.span)
        assert layer_quant.uses_checkpoint_codes == (len(inputs) == INPUTS or "g_idx" not in tensors)
        if not layer_quant.uses_checkpoint_codes:
            continue
        backend = RecordingBackend()
        parts = [(NAME, (outputs, inputs))]
        read_matrix(checkpoint, backend, layer_quant, parts)
        ((quant_format, weight),) = backend.packed
        if layer_quant.reorders_inputs:
            columns = read_input_order(checkpoint, layer_quant, parts)
        assert [part.dtype for part in weight] == [torch.uint8, torch.float32, torch.uint8, torch.float32]
        assert all(part.is_contiguous() for part in weight)
        assert torch.equal(weight.codes, expected.codes[rows][:, columns])
        assert torch.equal(weight.scales.repeat_interleave(quant_format.group, 1), expected.scales[rows][:, columns])
        assert torch.equal(weight.zeros.repeat_interleave(quant_format.group, 1), expected.zeros[rows][:, columns])
        assert torch.equal(weight.output_scales, expected.output_scales[rows])


def test_a_tensor_scale_is_multiplied_in_unless_the_scales_are_e4m3(tmp_path):
    scheme, tensors, expected = fp4("modelopt")
    checkpoint = open_matrix(tmp_path, scheme, tensors)
    layer_quant = plan_for([checkpoint.headers[NAME].quant_form.without_hints()], [], range(INPUTS))
    backend = RecordingBackend()
    read_matrix(checkpoint, backend, layer_quant, [(NAME, WHOLE)])
    ((quant_format, weight),) = backend.packed
    assert quant_format.scale_dtype == "float32"
    assert torch.equal(weight.scales, expected.scales[:, ::16] * 0.3)
    assert (weight.output_scales == 1).all()


@pytest.mark.parametrize(
    ("outputs", "inputs", "square"),
    [
        ([range(128, 384), range(256, 320)], range(128, 256), True),  # the last run is ragged
        ([range(127, -1, -1)], range(384), True),
        ([range(64), range(64)], range(384), False),
        ([range(64, 192)], range(384), False),
        ([range(128)], range(192), False),
    ],
)
def test_blocks_are_square_only_if_the_slicing_keeps_them(outputs, inputs, square):
    forms = [CheckpointQuant("fp8", 128, strategy="block")] * len(outputs)
    assert plan_for(forms, outputs, inputs).quant_format.square_blocks == square


def test_a_channels_scale_spans_an_uneven_slice():
    assert plan_for([CheckpointQuant("fp8", INPUTS, strategy="channel")], [], range(80, 240)).quant_format.group == 160


def test_parts_that_differ_only_in_their_hints_keep_their_codes():
    first = CheckpointQuant("fp8", 128, "", "bfloat16", True, "block")
    layer_quant = plan_for([first, CheckpointQuant("fp8", 128, "", "float16")], [range(128)] * 2, range(INPUTS))
    assert layer_quant.uses_checkpoint_codes
    assert layer_quant.quant_format == QuantFormat("fp8", 128)


@pytest.mark.parametrize(("target", "w8a8"), [("re:^m$", False), ("m", False), ("re:other", True)])
def test_the_group_that_names_a_module_says_whether_its_activations_are_quantized(tmp_path, target, w8a8):
    scheme, tensors, _ = int8()
    scheme["config_groups"]["group_1"] = compressed()["config_groups"]["group_0"] | {"targets": [target]}
    assert open_matrix(tmp_path, scheme, tensors).headers[NAME].quant_form.w8a8 == w8a8


def test_zero_points_of_the_wrong_shape_are_refused(tmp_path):
    scheme, tensors, _ = int8(9)
    with pytest.raises(StartupError, match=r"m.weight_zero_point has shape \[5, 1\], which does not fit"):
        open_matrix(tmp_path, scheme, tensors | {"weight_zero_point": tensors["weight_zero_point"][:5]})


def test_every_hint_reaches_the_fingerprint():
    form = CheckpointQuant("fp8", 128)
    forms = [form, form._replace(scale_dtype="bfloat16"), form._replace(w8a8=True), form._replace(strategy="block")]
    assert len({QuantPlan(None, {NAME: form}).fingerprint for form in forms}) == len(forms)


def test_the_hashes_follow_the_slices_bytes_and_how_they_are_read(tmp_path):
    scheme, tensors, _ = gptq(4)

    def hashes(folder, scheme, tensors):
        checkpoint = open_matrix(tmp_path / folder, scheme, tensors)
        checkpoint.read(NAME, WeightSlice(OUTPUTS, range(64)), WHOLE[1])
        return checkpoint.content_hash(lambda own: [own]), hash_tensors(checkpoint.headers, 0, 1, lambda own: [own])

    slice_hash, whole_hash = hashes("first", scheme, tensors)
    assert hashes("copy", scheme, tensors) == (slice_hash, whole_hash)
    assert not {slice_hash, whole_hash} & set(hashes("v2", scheme | {"checkpoint_format": "gptq_v2"}, tensors))
    for name, tensor in tensors.items():
        for column in (0, -1):  # inside the slice, and outside it
            changed = tensor.clone()
            changed[0, column] += 1
            new_slice_hash, new_whole_hash = hashes(f"{name}{column}", scheme, tensors | {name: changed})
            assert new_whole_hash != whole_hash
            assert (new_slice_hash != slice_hash) == (column == 0)


@pytest.mark.parametrize(
    ("shape", "method", "expert_parallel"), [(DENSE, "awq", False), (MIXTURE, "gptq", False), (MIXTURE, "awq", True)]
)
def test_a_rank_of_four_unpacks_a_quarter_of_the_bytes(tmp_path, monkeypatch, shape, method, expert_parallel):
    int4_noise_checkpoint(tmp_path, shape, method)
    config = EngineConfig(model=str(tmp_path), device="cpu")
    model_config = read_model_config(config)
    stored = read_headers(tmp_path)
    packed_bytes = sum(header.nbytes for name, header in stored.items() if "_proj." in name)
    uploaded = []
    upload = unpacking._upload

    def counting_upload(packed, device):
        uploaded.append(packed.items.nbytes)
        return upload(packed, device)

    monkeypatch.setattr(unpacking, "_upload", counting_upload)
    for rank in range(4):
        uploaded.clear()
        time_loading(config, model_config, ParallelLayout(tp_size=4, expert_parallel=expert_parallel), rank)
        assert sum(uploaded) == packed_bytes / 4


class OwnFormatsBackend(RecordingBackend):
    """Chooses other formats than the default, and has as much memory as it is told."""

    free_bytes = 1 << 30

    def quant_format_for(self, kind, inputs, sensitivity):
        return None if sensitivity == "embedding" else QuantFormat(kind, inputs, w8a8=True)

    def free_memory(self):
        return self.free_bytes


def test_the_backend_chooses_the_formats_and_the_memory_check_follows(tmp_path):
    int4_noise_checkpoint(tmp_path, DENSE | {"vocab_size": 1024}, "awq")
    model_config = read_model_config(EngineConfig(model=str(tmp_path), quantization="fp8"))
    backend = OwnFormatsBackend()
    shard = ModelShard(model_config.spec, ParallelLayout(), 0)
    bank = LoraBank(backend, 0, 1)
    ctx = LayerContext(backend, shard, None, [LocalDispatcher(backend)], bank, model_config.quant_plan)
    model, _ = load_model(model_config, ctx, 1, 0, lambda own: [own])
    assert model.embedding_and_head.lm_head.matrix.coding is None
    assert model.layers[0].mlp.down.matrix.coding == QuantFormat("fp8", 1024, w8a8=True)
    backend.free_bytes = int(0.95 * model.weight_bytes())
    with pytest.raises(StartupError, match="too little memory"):
        load_model(model_config, ctx, 1, 0, lambda own: [own])

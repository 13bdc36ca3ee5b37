"""The checks of every native family, of the transformers fallback, and of two published shapes."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shoal.configs.engine import EngineConfig
from shoal.engine.request import PoolingParams, PromptImage, Request
from shoal.models.config import read_model_config
from shoal.models.families import FAMILIES
from shoal.models.families.encoders import ENCODERS
from shoal.models.families.vision import VISION_FAMILIES
from shoal.models.spec import HFConfig
from shoal.models.vision.geometry import ImageGeometry
from shoal.ops.gpu_check.check import GpuCheck, GpuCheckContext
from shoal.ops.gpu_check.model_case import SMALL_ENGINE_SETTINGS, ModelCheckCase, check_model_case, mixed_requests
from shoal.ops.gpu_check.oracles import TransformersOracle
from shoal.ops.seeded.checkpoints import tiny_checkpoint
from shoal.ops.seeded.large import LLAMA_8B, QWEN3_MOE, seeded_checkpoint
from shoal.ops.seeded.shapes import FAMILY_SHAPES, TINY_SHAPE, TINY_VOCAB
from shoal.ops.seeded.vision import IMAGE_TOKEN, VISION_VOCAB_SIZE, image_file_bytes, noise_image, vision_checkpoint

SMALL_ENGINE_GIB = 1.5  # a small engine, which is mostly its CUDA context and cuBLAS's workspaces

_TRANSFORMERS_FAMILIES = ("cohere2", "olmoe")  # one has sliding windows, and one experts
_PUBLISHED = {"Llama 3.1 8B": LLAMA_8B, "Qwen3-30B-A3B": QWEN3_MOE}


def family_checks() -> Iterator[GpuCheck]:
    """Yields a check for each family. Those with more parts than Llama have more kernels to compile."""
    for family in FAMILIES:
        seconds = 45 if family in FAMILY_SHAPES else 30
        yield GpuCheck(
            f"family {family}", partial(check_model_case, partial(decoder_case, family)), seconds, SMALL_ENGINE_GIB
        )
    for family in VISION_FAMILIES:
        yield GpuCheck(
            f"images, {family}", partial(check_model_case, partial(_vision_case, family)), 40, SMALL_ENGINE_GIB
        )
    for family in ENCODERS:
        yield GpuCheck(
            f"pooling, {family}", partial(check_model_case, partial(_classifier_case, family)), 20, SMALL_ENGINE_GIB
        )
    yield GpuCheck("pooling, qwen3", partial(check_model_case, _embedding_case), 20, SMALL_ENGINE_GIB)
    for family in _TRANSFORMERS_FAMILIES:
        yield GpuCheck(
            f"transformers fallback, {family}",
            partial(check_model_case, partial(_transformers_case, family)),
            30,
            SMALL_ENGINE_GIB,
        )
    for name, shape in _PUBLISHED.items():
        yield GpuCheck(
            f"layers of {name}", partial(check_model_case, partial(_published_case, shape)), 65, memory_gib=9
        )


def decoder_case(family: str, context: GpuCheckContext, **shape: Any) -> ModelCheckCase:
    """Returns a small seeded model of the family, with transformers as its oracle."""
    folder = context.folder / "model"
    model = tiny_checkpoint(folder, family, **shape)
    return ModelCheckCase(folder, TransformersOracle(model, TINY_VOCAB))


def _transformers_case(family: str, context: GpuCheckContext) -> ModelCheckCase:
    return replace(decoder_case(family, context), allow_nondeterminism=True)


def _vision_case(family: str, context: GpuCheckContext) -> ModelCheckCase:
    folder = context.folder / "model"
    oracle = TransformersOracle(vision_checkpoint(folder, family), VISION_VOCAB_SIZE)
    vision = read_model_config(EngineConfig(model=str(folder))).spec.vision
    assert vision
    requests = [
        replace(request, sampling=replace(request.sampling, logit_bias={IMAGE_TOKEN: -100.0}))
        for request in mixed_requests()[:5]
    ]
    requests[2] = _with_images(requests[2], vision.geometry, [(130, 40), (20, 70)])
    requests[3] = _with_images(requests[3], vision.geometry, [(96, 72)])
    return ModelCheckCase(folder, oracle, requests)


def _with_images(request: Request, geometry: ImageGeometry, sizes: list[tuple[int, int]]) -> Request:
    """Appends images of those sizes to the prompt, with a token of text after each run of image tokens."""
    prompt = list(request.prompt)
    images = []
    for size in sizes:
        layout = geometry.token_layout(size, False)
        starts = []
        for _ in range(layout.num_runs):
            starts.append(len(prompt))
            prompt += [IMAGE_TOKEN] * layout.tokens_per_run + [ord(" ")]
        data = image_file_bytes(noise_image(*size))
        images.append(
            PromptImage(
                data, False, hashlib.sha256(data).digest(), tuple(starts), layout.tokens_per_run, layout.num_columns
            )
        )
    return replace(request, prompt=prompt, images=tuple(images))


def _classifier_case(family: str, context: GpuCheckContext) -> ModelCheckCase:
    folder = context.folder / "model"
    shape: HFConfig = {"hidden_dim": TINY_SHAPE["intermediate_size"]} if family == "distilbert" else {}
    model = tiny_checkpoint(folder, family, kind="AutoModelForSequenceClassification", num_labels=32, **shape)
    whole_texts = {"max_num_batched_tokens": SMALL_ENGINE_SETTINGS["max_model_len"]}
    return ModelCheckCase(folder, TransformersOracle(model, TINY_VOCAB), _pooled_requests(), whole_texts)


def _embedding_case(context: GpuCheckContext) -> ModelCheckCase:
    folder = context.folder / "model"
    model = tiny_checkpoint(folder, "qwen3")
    return ModelCheckCase(folder, TransformersOracle(model.model, TINY_VOCAB), _pooled_requests(), {"convert": "embed"})


def _pooled_requests() -> list[Request]:
    """Returns pooling requests without the lowest token ids, since RoBERTa takes one of those for padding."""
    return [
        Request(request.id, [max(2, token) for token in request.prompt], pooling=PoolingParams())
        for request in mixed_requests()
    ]


def _published_case(shape: HFConfig, context: GpuCheckContext) -> ModelCheckCase:
    """Returns the first layers of a published shape, whose products take other tiles and libraries than small ones.

    The MoE model has one layer, which is as large as three of the dense model's.
    """
    shape = shape | {"vocab_size": 8192, "num_hidden_layers": 1 if "num_experts" in shape else 2}
    if context.device == "cpu":
        shape |= {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 32, "head_dim": 16}
    folder = context.folder / "model"
    oracle = TransformersOracle(seeded_checkpoint(folder, shape, context.device).float(), shape["vocab_size"])
    settings = {"max_num_seqs": 32, "max_num_batched_tokens": 512}
    first = mixed_requests()[3]
    crowd = [
        replace(first, id=f"crowd {start}", prompt=first.prompt[start:] + first.prompt[:start]) for start in range(20)
    ]
    return ModelCheckCase(folder, oracle, mixed_requests() + crowd, settings, dtypes=(torch.bfloat16,))

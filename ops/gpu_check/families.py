"""The checks of every native family, of the transformers fallback, and of two published shapes."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shoal.configs.engine import EngineConfig
from shoal.engine.request import Image, Pooling, Request
from shoal.models.card import read_card
from shoal.models.families import FAMILIES
from shoal.models.families.encoders import ENCODERS
from shoal.models.families.vision import SEEING
from shoal.models.spec import Config
from shoal.models.vision.geometry import Geometry
from shoal.ops.gpu_check.check import Check, Workspace
from shoal.ops.gpu_check.oracles import TransformersOracle
from shoal.ops.gpu_check.subject import SMALL_ENGINE, Subject, check_subject, mixed_requests
from shoal.ops.seeded.checkpoints import tiny_checkpoint
from shoal.ops.seeded.large import LLAMA_8B, QWEN3_MOE, seeded_checkpoint
from shoal.ops.seeded.pictures import IMAGE_TOKEN, SEEING_VOCAB, as_file, noise, seeing_checkpoint
from shoal.ops.seeded.shapes import FAMILY_SHAPES, TINY_SHAPE, TINY_VOCAB

SMALL_GIB = 1.5  # a small engine, which is mostly its CUDA context and cuBLAS's workspaces

_HOSTED = ("cohere2", "olmoe")  # which transformers runs: one with windows, and one with experts
_PUBLISHED = {"Llama 3.1 8B": LLAMA_8B, "Qwen3-30B-A3B": QWEN3_MOE}


def family_checks() -> Iterator[Check]:
    """Lists the checks. Families with more than Llama's parts have more kernels to compile."""
    for family in FAMILIES:
        seconds = 45 if family in FAMILY_SHAPES else 30
        yield Check(f"family {family}", partial(check_subject, partial(decoder, family)), seconds, SMALL_GIB)
    for family in SEEING:
        yield Check(f"images, {family}", partial(check_subject, partial(_seeing, family)), 40, SMALL_GIB)
    for family in ENCODERS:
        yield Check(f"vectors, {family}", partial(check_subject, partial(_classifier, family)), 20, SMALL_GIB)
    yield Check("vectors, qwen3", partial(check_subject, _embedder), 20, SMALL_GIB)
    for family in _HOSTED:
        yield Check(f"transformers fallback, {family}", partial(check_subject, partial(_hosted, family)), 30, SMALL_GIB)
    for name, shape in _PUBLISHED.items():
        yield Check(f"layers of {name}", partial(check_subject, partial(_published, shape)), 65, gib=9)


def decoder(family: str, workspace: Workspace, **shape: Any) -> Subject:
    """Returns a small seeded model of the family, with transformers as its oracle."""
    folder = workspace.folder / "model"
    model = tiny_checkpoint(folder, family, **shape)
    return Subject(folder, TransformersOracle(model, TINY_VOCAB))


def _hosted(family: str, workspace: Workspace) -> Subject:
    return replace(decoder(family, workspace), may_vary=True)


def _seeing(family: str, workspace: Workspace) -> Subject:
    folder = workspace.folder / "model"
    oracle = TransformersOracle(seeing_checkpoint(folder, family), SEEING_VOCAB)
    vision = read_card(EngineConfig(model=str(folder))).spec.vision
    assert vision
    requests = [
        replace(request, sampling=replace(request.sampling, logit_bias={IMAGE_TOKEN: -100.0}))
        for request in mixed_requests()[:5]
    ]
    requests[2] = _with_images(requests[2], vision.geometry, [(130, 40), (20, 70)])
    requests[3] = _with_images(requests[3], vision.geometry, [(96, 72)])
    return Subject(folder, oracle, requests)


def _with_images(request: Request, geometry: Geometry, sizes: list[tuple[int, int]]) -> Request:
    """Appends pictures of those sizes to the prompt, with a token of text after each run of image tokens."""
    prompt = list(request.prompt)
    images = []
    for size in sizes:
        layout = geometry.layout(size, False)
        starts = []
        for _ in range(layout.runs):
            starts.append(len(prompt))
            prompt += [IMAGE_TOKEN] * layout.length + [ord(" ")]
        data = as_file(noise(*size))
        images.append(Image(data, False, hashlib.sha256(data).digest(), tuple(starts), layout.length, layout.columns))
    return replace(request, prompt=prompt, images=tuple(images))


def _classifier(family: str, workspace: Workspace) -> Subject:
    folder = workspace.folder / "model"
    shape: Config = {"hidden_dim": TINY_SHAPE["intermediate_size"]} if family == "distilbert" else {}
    model = tiny_checkpoint(folder, family, kind="AutoModelForSequenceClassification", num_labels=32, **shape)
    whole_texts = {"max_num_batched_tokens": SMALL_ENGINE["max_model_len"]}
    return Subject(folder, TransformersOracle(model, TINY_VOCAB), _pooled_requests(), whole_texts)


def _embedder(workspace: Workspace) -> Subject:
    folder = workspace.folder / "model"
    model = tiny_checkpoint(folder, "qwen3")
    return Subject(folder, TransformersOracle(model.model, TINY_VOCAB), _pooled_requests(), {"convert": "embed"})


def _pooled_requests() -> list[Request]:
    """Leaves out the lowest ids, since RoBERTa takes one of them for padding."""
    return [Request(own.id, [max(2, token) for token in own.prompt], pooling=Pooling()) for own in mixed_requests()]


def _published(shape: Config, workspace: Workspace) -> Subject:
    """Returns the first layers of a published shape, whose products take other tiles and libraries than small ones.

    The mixture has one layer, which is as large as three of the dense model's.
    """
    shape = shape | {"vocab_size": 8192, "num_hidden_layers": 1 if "num_experts" in shape else 2}
    if workspace.device == "cpu":
        shape |= {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 32, "head_dim": 16}
    folder = workspace.folder / "model"
    oracle = TransformersOracle(seeded_checkpoint(folder, shape, workspace.device).float(), shape["vocab_size"])
    settings = {"max_num_seqs": 32, "max_num_batched_tokens": 512}
    first = mixed_requests()[3]
    crowd = [
        replace(first, id=f"crowd {start}", prompt=first.prompt[start:] + first.prompt[:start]) for start in range(20)
    ]
    return Subject(folder, oracle, mixed_requests() + crowd, settings, dtypes=(torch.bfloat16,))

"""From a model's card to a loaded model on a backend."""

import hashlib
import math
from dataclasses import replace

from shoal.configs.engine import StartupError
from shoal.kernels.backend import Backend
from shoal.models import rope
from shoal.models.card import ModelCard
from shoal.models.checkpoint import Checkpoint
from shoal.models.decoder import Decoder
from shoal.models.layers import load_weights


def load_model(card: ModelCard, ops: Backend) -> tuple[Decoder, bytes]:
    """The model, and a hash of all that decides its bits: weights, shape, rotations and numerics."""
    checkpoint = Checkpoint(card.folder)
    size = sum(math.prod(header.shape) for header in checkpoint.headers.values()) * ops.dtype.itemsize
    free = ops.free_memory()
    if size > free:
        raise StartupError(f"too little memory: the weights take {size >> 20} MiB and {free >> 20} MiB are free")
    # A head that the checkpoint holds is used even if the config ties it, as in transformers.
    spec = replace(card.spec, tied=card.spec.tied and "lm_head.weight" not in checkpoint.headers)
    rotations = rope.rotations(spec, card.context)
    model = Decoder(ops, spec, rotations)
    load_weights(model, checkpoint)
    first_turn = rotations[1].tolist()  # some scalings depend on the context
    return model, hashlib.sha256(checkpoint.content_hash() + repr((spec, first_turn, ops.numerics)).encode()).digest()

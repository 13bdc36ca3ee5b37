"""`DecoderSpec` and its parts: a description of an architecture, from which the native decoder is built.

These values are hashed into KV keys. A new field that decides a bit must be added to `key_format.py` too.
"""

from shoal.models.spec.attention import (
    BlockIndexerSpec,
    IndexerSpec,
    KVHeadsSpec,
    MLASpec,
    QueryScaleSpec,
    RecurrentSpec,
)
from shoal.models.spec.compression import CompressedAttentionSpec, KeyCompression
from shoal.models.spec.decoder import DecoderSpec, HFConfig, ModelScales, TopLevelNames
from shoal.models.spec.layer import BlockSpec, LayerSpec
from shoal.models.spec.mlp import MLPNames, MoESpec
from shoal.models.spec.pooling import EncoderSpec, LogitScoreSpec, PoolerDenseSpec, PoolerSpec
from shoal.models.spec.residual import GatedResidualSpec, HyperConnectionSpec, NgramEmbeddingSpec, PerLayerInputSpec
from shoal.models.spec.vision import BidirectionalImageSpec, FusedRows, VisionSpec

__all__ = [
    "BidirectionalImageSpec",
    "BlockIndexerSpec",
    "BlockSpec",
    "CompressedAttentionSpec",
    "DecoderSpec",
    "EncoderSpec",
    "FusedRows",
    "GatedResidualSpec",
    "HFConfig",
    "HyperConnectionSpec",
    "IndexerSpec",
    "KVHeadsSpec",
    "KeyCompression",
    "LayerSpec",
    "LogitScoreSpec",
    "MLASpec",
    "MLPNames",
    "MoESpec",
    "ModelScales",
    "NgramEmbeddingSpec",
    "PerLayerInputSpec",
    "PoolerDenseSpec",
    "PoolerSpec",
    "QueryScaleSpec",
    "RecurrentSpec",
    "TopLevelNames",
    "VisionSpec",
]

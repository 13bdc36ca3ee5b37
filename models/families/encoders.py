"""BERT and its kin."""

from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.models.families.keys import count
from shoal.models.spec import Config, DecoderSpec, EncoderSpec, LayerSpec, Scales

_BERT = EncoderSpec(
    layers="encoder.layer",
    attention=("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    mlp_norm="output.LayerNorm",
    classifier=("{}pooler.dense", "Tanh", "classifier"),
    segments=2,
)
_ROBERTA = replace(_BERT, classifier=("classifier.dense", "Tanh", "classifier.out_proj"), first_position=2)

ENCODERS = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": EncoderSpec(
        layers="transformer.layer",
        attention=("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
        classifier=("pre_classifier", "ReLU", "classifier"),
    ),
}
_DISTILBERT_KEYS = {"dim": "hidden_size", "hidden_dim": "intermediate_size", "activation": "hidden_act"}
_DISTILBERT_KEYS |= {"n_heads": "num_attention_heads", "n_layers": "num_hidden_layers"}


def read_encoder(config: Config, encoder: EncoderSpec) -> DecoderSpec:
    config = {_DISTILBERT_KEYS.get(key, key): value for key, value in config.items()}
    for key, only in {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}.items():
        if config.get(key, only) != only:
            raise StartupError(f"an encoder's {key} must be {only!r}, and this one's is {config[key]!r}")
    width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    first = count(config, "pad_token_id", 1) + 1 if encoder.first_position else 0
    return DecoderSpec(
        vocab_size=count(config, "vocab_size"),
        width=width,
        mlp_width=count(config, "intermediate_size"),
        query_heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        norm_eps=config.get("layer_norm_eps", 1e-12),
        tied=False,
        dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
        rope={"rope_type": "none"},
        max_positions=count(config, "max_position_embeddings", 512) - first,
        layers=(LayerSpec(qkv_bias=True, output_bias=True, mlp_bias=True),) * count(config, "num_hidden_layers"),
        mixture=None,
        scales=Scales(),
        encoder=replace(
            encoder, segments=encoder.segments and count(config, "type_vocab_size", 2), first_position=first
        ),
    )

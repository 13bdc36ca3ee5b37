"""The encoder families: BERT, RoBERTa, XLM-RoBERTa and DistilBERT."""

from dataclasses import replace

from shoal.configs.errors import StartupError
from shoal.models.families.config_keys import read_positive_int
from shoal.models.spec import DecoderSpec, EncoderSpec, HFConfig, LayerSpec, ModelScales

_BERT = EncoderSpec(
    layers="encoder.layer",
    attention=("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    mlp_norm="output.LayerNorm",
    classifier=("{}pooler.dense", "Tanh", "classifier"),
    num_token_types=2,
)
_ROBERTA = replace(_BERT, classifier=("classifier.dense", "Tanh", "classifier.out_proj"), position_offset=2)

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


def read_encoder(config: HFConfig, encoder: EncoderSpec) -> DecoderSpec:
    """Returns the spec of an encoder, given the names of its family's tensors."""
    config = {_DISTILBERT_KEYS.get(key, key): value for key, value in config.items()}
    for key, supported in {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}.items():
        if config.get(key, supported) != supported:
            raise StartupError(f"an encoder's {key} must be {supported!r}, and this one's is {config[key]!r}")
    hidden_size = read_positive_int(config, "hidden_size")
    num_heads = read_positive_int(config, "num_attention_heads")
    position_offset = read_positive_int(config, "pad_token_id", 1) + 1 if encoder.position_offset else 0
    layer = LayerSpec(qkv_bias=True, output_bias=True, mlp_bias=True)
    num_token_types = read_positive_int(config, "type_vocab_size", 2) if encoder.num_token_types else 0
    return DecoderSpec(
        vocab_size=read_positive_int(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=read_positive_int(config, "intermediate_size"),
        num_query_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=hidden_size // num_heads,
        norm_eps=config.get("layer_norm_eps", 1e-12),
        has_tied_embeddings=False,
        dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
        rope={"rope_type": "none"},
        max_positions=read_positive_int(config, "max_position_embeddings", 512) - position_offset,
        layers=(layer,) * read_positive_int(config, "num_hidden_layers"),
        moe=None,
        scales=ModelScales(),
        encoder=replace(encoder, num_token_types=num_token_types, position_offset=position_offset),
    )

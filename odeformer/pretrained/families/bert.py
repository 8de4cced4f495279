"""BERT, RoBERTa and DistilBERT, whose norms come after the skips."""

from dataclasses import replace
from typing import Any

from odeformer.pretrained.family import (
    ACTIVATIONS,
    Family,
    Head,
    Settings,
    Weights,
    text_labels,
    text_sizes,
)
from odeformer.pretrained.options import Options
from odeformer.tasks.text.classification.model import TextClassifier
from odeformer.tasks.text.language.masked import MaskedLanguageModel

_POSITIONS = "embeddings.position_embeddings.weight"
_POOLER = "pooler.dense."


def _body(config: Any, hidden: int, activation: str, eps: float) -> Settings:
    shape = {"block": "post-norm", "mlp_ratio": hidden / config.hidden_size}
    norms = {"entry_norm": True, "norm_eps": eps}
    return text_sizes(config) | shape | norms | {"activation": ACTIVATIONS[activation]}


def _bert(config: Any) -> Settings:
    body = _body(config, config.intermediate_size, config.hidden_act, config.layer_norm_eps)
    return body | {"token_types": config.type_vocab_size}


def _fills_gaps(dense: str, norm: str, decoder: str, activation: str | None) -> Head:
    """`activation` is the option that names it, or None for GELU."""
    return Head(
        MaskedLanguageModel,
        {
            "head.project.": f"{dense}.",
            "head.norm.": f"{norm}.",
            "head.tokens": f"{decoder}.weight",
            "head.bias": f"{decoder}.bias",
        },
        lambda config: {
            "head_activation": ACTIVATIONS[getattr(config, activation)] if activation else "gelu",
            "head_bias": True,
        },
    )


def _classifies(dense: str, out: str) -> Head:
    return Head(TextClassifier, {"head.project.": dense, "head.": out}, text_labels)


_BARE = Head(
    TextClassifier,
    {"head.project.": _POOLER},
    lambda config: {"num_classes": 0},
    pooler=lambda config: {"head_activation": "tanh"},
)
_TRANSFORM = "cls.predictions.transform"
_BERT_GAPS = _fills_gaps(
    f"{_TRANSFORM}.dense", f"{_TRANSFORM}.LayerNorm", "cls.predictions.decoder", "hidden_act"
)

BERT = Family(
    heads={
        "BertForMaskedLM": _BERT_GAPS,
        "BertForPreTraining": _BERT_GAPS,
        "BertForSequenceClassification": _classifies(_POOLER, "classifier."),
        "BertModel": _BARE,
    },
    classifier={"pooling": "first", "head_activation": "tanh"},
    options=Options(
        applied="layer_norm_eps type_vocab_size",
        harmless="embedding_size",  # only to skip a check
        only={
            **dict.fromkeys(("add_cross_attention", "is_causal", "is_decoder"), (False,)),
            "hidden_act": tuple(ACTIVATIONS),
            "position_embedding_type": ("absolute",),
        },
    ),
    settings=_bert,
    outer={
        "embedding.tokens": "embeddings.word_embeddings.weight",
        "embedding.positions": _POSITIONS,
        "embedding.types": "embeddings.token_type_embeddings.weight",
        "embedding.norm.": "embeddings.LayerNorm.",
    },
    layers="encoder.layer.{}.",
    layer={
        "attention.qkv.": "attention.self.query. attention.self.key. attention.self.value.",
        "attention.out.": "attention.output.dense.",
        "attention_norm.": "attention.output.LayerNorm.",
        "mlp.up.": "intermediate.dense.",
        "mlp.down.": "output.dense.",
        "mlp_norm.": "output.LayerNorm.",
    },
)


def _skip_positions(weights: Weights, config: Any) -> None:
    """RoBERTa's first are for padding, or for nothing."""
    weights[_POSITIONS] = weights[_POSITIONS][config.pad_token_id + 1 :]


def _roberta(name: str) -> Family:
    gaps = _fills_gaps("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", None)
    classes = _classifies("classifier.dense.", "classifier.out_proj.")
    heads = {"ForMaskedLM": gaps, "ForSequenceClassification": classes, "Model": _BARE}
    return replace(
        BERT,
        heads={name + kind: head for kind, head in heads.items()},
        settings=lambda c: _bert(c) | {"context": c.max_position_embeddings - c.pad_token_id - 1},
        fit_positions=_skip_positions,
    )


ROBERTA, XLM_ROBERTA = _roberta("Roberta"), _roberta("XLMRoberta")

DISTILBERT = replace(
    BERT,
    heads={
        "DistilBertForMaskedLM": _fills_gaps(
            "vocab_transform", "vocab_layer_norm", "vocab_projector", "activation"
        ),
        "DistilBertForSequenceClassification": _classifies("pre_classifier.", "classifier."),
        "DistilBertModel": _BARE,
    },
    classifier={"pooling": "first", "head_activation": "relu"},
    options=Options(
        applied="dim hidden_dim n_heads n_layers sinusoidal_pos_embds",
        only={"activation": tuple(ACTIVATIONS), "is_causal": (False,)},
    ),
    settings=lambda config: _body(config, config.hidden_dim, config.activation, 1e-12),
    layers="transformer.layer.{}.",
    layer={
        "attention.qkv.": "attention.q_lin. attention.k_lin. attention.v_lin.",
        "attention.out.": "attention.out_lin.",
        "attention_norm.": "sa_layer_norm.",
        "mlp.up.": "ffn.lin1.",
        "mlp.down.": "ffn.lin2.",
        "mlp_norm.": "output_layer_norm.",
    },
)

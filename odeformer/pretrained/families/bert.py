"""BERT, RoBERTa and DistilBERT, whose norms come after the skips."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from odeformer.models.language import MaskedLanguageModel
from odeformer.models.text import TextClassifier
from odeformer.pretrained.family import (
    ACTIVATIONS,
    Family,
    Head,
    Settings,
    Weights,
    text_labels,
    text_sizes,
)

_POSITIONS = "embeddings.position_embeddings.weight"
_POOLER = "{prefix}pooler.dense."
_PRETRAINING = r"(pooler|cls\.seq_relationship)\..*"
_BIASES = {  # two names for the bias of the logits, of which the second is the one that is read
    "cls.predictions.bias": "cls.predictions.decoder.bias",
    "lm_head.bias": "lm_head.decoder.bias",
}


def _body(config: Any, hidden: int, activation: str, eps: float) -> Settings:
    shape = {"block": "post-norm", "mlp_ratio": hidden / config.hidden_size}
    norms = {"entry_norm": True, "norm_eps": eps, "end_norm_eps": eps}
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
        spare=_PRETRAINING,
    )


def _classifies(dense: str, out: str) -> Head:
    names = {"head.project.": dense, "head.": out}
    return Head(TextClassifier, names, text_labels, spare=_PRETRAINING)


def _arrive(weights: Weights, config: Any, settings: Settings) -> None:
    for first, second in _BIASES.items():
        if first in weights:
            weights.setdefault(second, weights.pop(first))
    if _POSITIONS in weights:  # RoBERTa's first rows are for padding, or for nothing
        weights[_POSITIONS] = weights[_POSITIONS][_skipped(config) :]


def _depart(weights: Weights, config: Any) -> None:
    weights |= {a: weights[b].clone() for a, b in _BIASES.items() if b in weights}
    name = next(name for name in weights if name.endswith(_POSITIONS))
    weights[name] = F.pad(weights[name], (0, 0, _skipped(config), 0))


def _skipped(config: Any) -> int:
    return config.pad_token_id + 1 if "roberta" in config.model_type else 0


_BARE = Head(
    TextClassifier,
    {"head.project.": _POOLER},
    lambda config: {"num_classes": 0},
    bare=True,
    spare=r"(cls\.|lm_head\.|vocab_).*",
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
    options={
        "hidden_act": tuple(ACTIVATIONS),
        "is_causal": (False,),
        "position_embedding_type": ("absolute",),
    },
    known="directionality layer_norm_eps type_vocab_size",
    settings=_bert,
    prefix="bert.",
    outer={
        "embedding.tokens": "embeddings.word_embeddings.weight",
        "embedding.positions": _POSITIONS,
        "embedding.types": "embeddings.token_type_embeddings.weight",
        "embedding.norm.": "embeddings.LayerNorm.",
    },
    layers="encoder.layer.{}.",
    layer={
        "attention.qkv.": tuple(f"attention.self.{part}." for part in ("query", "key", "value")),
        "attention.out.": "attention.output.dense.",
        "attention_norm.": "attention.output.LayerNorm.",
        "mlp.up.": "intermediate.dense.",
        "mlp.down.": "output.dense.",
        "mlp_norm.": "output.LayerNorm.",
    },
    renamed={r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"},
    spare=r"embeddings\.(position|token_type)_ids",
    arrive=_arrive,
    depart=_depart,
)


def _roberta(name: str) -> Family:
    gaps = _fills_gaps("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", None)
    classes = _classifies("classifier.dense.", "classifier.out_proj.")
    heads = {"ForMaskedLM": gaps, "ForSequenceClassification": classes, "Model": _BARE}
    return replace(
        BERT,
        heads={name + kind: head for kind, head in heads.items()},
        settings=lambda c: _bert(c) | {"context": c.max_position_embeddings - _skipped(c)},
        prefix="roberta.",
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
    options={"activation": tuple(ACTIVATIONS), "is_causal": (False,)},
    known="dim hidden_dim n_heads n_layers sinusoidal_pos_embds tie_weights_",
    settings=lambda config: _body(config, config.hidden_dim, config.activation, 1e-12),
    prefix="distilbert.",
    layers="transformer.layer.{}.",
    layer={
        "attention.qkv.": tuple(f"attention.{part}_lin." for part in "qkv"),
        "attention.out.": "attention.out_lin.",
        "attention_norm.": "sa_layer_norm.",
        "mlp.up.": "ffn.lin1.",
        "mlp.down.": "ffn.lin2.",
        "mlp_norm.": "output_layer_norm.",
    },
)

"""BERT, RoBERTa and DistilBERT."""

from dataclasses import replace

from gptbert.hub.family import ACTIVATION, SHARED, SIZES, Coded, Family
from gptbert.presets import preset

_EMBEDDINGS = {
    "tokens": "~embeddings.word_embeddings",
    "backbone/positions": "~embeddings.position_embeddings",
    "backbone/segments": "~embeddings.token_type_embeddings",
    "backbone/embedding_norm": "~embeddings.LayerNorm",
}
_LINEAR = {"head/linear": "classifier"}
_CLASSES = {
    "ForMaskedLM": {},
    "ForSequenceClassification": _LINEAR,
    "ForMultipleChoice": _LINEAR,
    "ForTokenClassification": _LINEAR,
    "ForQuestionAnswering": {"head/linear": "qa_outputs"},
}

BERT = Family(
    name="Bert",
    base=preset("bert-base", mlp_width=3072),
    options={
        **SIZES,
        "type_vocab_size": Coded("segments", lambda size, _: size, lambda config: config.segments or 1),
        "layer_norm_eps": "norm_eps",
        "hidden_act": ACTIVATION,
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    },
    prefix="bert",
    modules={
        **_EMBEDDINGS,
        "pooler": "~pooler.dense",
        "lm/transform": "cls.predictions.transform.dense",
        "lm/norm": "cls.predictions.transform.LayerNorm",
        "lm": "cls.predictions.decoder",
        "order": "cls.seq_relationship",
    },
    layer="~encoder.layer.#",
    block={
        **{f"attention/{name}": f"attention.self.{name}" for name in ("query", "key", "value")},
        "attention/output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp/up": "intermediate.dense",
        "mlp/down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
    classes={"ForPreTraining": {}, **_CLASSES, "ForNextSentencePrediction": {}},
)
ROBERTA = replace(
    BERT,
    name="Roberta",
    base=replace(BERT.base, vocab_size=50265, context=510, position_offset=2, pair_separators=2),
    options={  # it numbers real tokens from its padding id + 1
        **BERT.options,
        "pad_token_id": Coded("position_offset", lambda pad, _: pad + 1, lambda config: config.position_offset - 1),
        "max_position_embeddings": Coded(
            "context",
            lambda rows, options: rows - options["pad_token_id"] - 1,
            lambda config: config.context + config.position_offset,
        ),
    },
    prefix="roberta",
    modules={
        **_EMBEDDINGS,
        "pooler": "~pooler.dense",
        "lm/transform": "lm_head.dense",
        "lm/norm": "lm_head.layer_norm",
        "lm": "lm_head.decoder",
    },
    classes=_CLASSES
    | {"ForSequenceClassification": {"pooler": "classifier.dense", "head/linear": "classifier.out_proj"}},
)
XLM_ROBERTA, CAMEMBERT = replace(ROBERTA, name="XLMRoberta"), replace(ROBERTA, name="Camembert")

DISTILBERT = Family(
    name="DistilBert",
    base=replace(BERT.base, layers=6, segments=0, pooler_activation="relu"),
    options={
        **SHARED,
        "max_position_embeddings": "context",
        "n_layers": "layers",
        "dim": "width",
        "n_heads": "heads",
        "hidden_dim": "mlp_width",
        "activation": ACTIVATION,
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
    prefix="distilbert",
    modules=_EMBEDDINGS | {"lm/transform": "vocab_transform", "lm/norm": "vocab_layer_norm", "lm": "vocab_projector"},
    layer="~transformer.layer.#",
    block={
        **{f"attention/{name}": f"attention.{name[0]}_lin" for name in ("query", "key", "value")},
        "attention/output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp/up": "ffn.lin1",
        "mlp/down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
    classes=_CLASSES
    | dict.fromkeys(["ForSequenceClassification", "ForMultipleChoice"], _LINEAR | {"pooler": "pre_classifier"}),
)

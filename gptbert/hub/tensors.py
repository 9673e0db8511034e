"""Converting between transformers' tensors and our parameters."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gptbert.errors import require
from gptbert.hub.configs import FAMILIES
from gptbert.store.weights import Params, flatten, unflatten

_THIRDS = ("query", "key", "value")
# Our modules and theirs. `~` is the prefix of their backbone, and `#` a layer's number.
_GPT = {
    "tokens": "~wte",
    "backbone/positions": "~wpe",
    **{f"backbone/layer_#/attention/{third}": "~h.#.attn.c_attn" for third in _THIRDS},
    "backbone/layer_#/attention/output": "~h.#.attn.c_proj",
    "backbone/layer_#/attention_norm": "~h.#.ln_1",
    "backbone/layer_#/mlp/up": "~h.#.mlp.c_fc",
    "backbone/layer_#/mlp/down": "~h.#.mlp.c_proj",
    "backbone/layer_#/mlp_norm": "~h.#.ln_2",
    "backbone/final_norm": "~ln_f",
    "lm": "lm_head",
}
_EMBEDDINGS = {
    "tokens": "~embeddings.word_embeddings",
    "backbone/positions": "~embeddings.position_embeddings",
    "backbone/segments": "~embeddings.token_type_embeddings",
    "backbone/embedding_norm": "~embeddings.LayerNorm",
}
_ENCODER = _EMBEDDINGS | {
    **{f"backbone/layer_#/attention/{third}": f"~encoder.layer.#.attention.self.{third}" for third in _THIRDS},
    "backbone/layer_#/attention/output": "~encoder.layer.#.attention.output.dense",
    "backbone/layer_#/attention_norm": "~encoder.layer.#.attention.output.LayerNorm",
    "backbone/layer_#/mlp/up": "~encoder.layer.#.intermediate.dense",
    "backbone/layer_#/mlp/down": "~encoder.layer.#.output.dense",
    "backbone/layer_#/mlp_norm": "~encoder.layer.#.output.LayerNorm",
    "pooler": "~pooler.dense",
}
_ROBERTA = _ENCODER | {"lm/transform": "lm_head.dense", "lm/norm": "lm_head.layer_norm", "lm": "lm_head.decoder"}
_MODULES = {
    "gpt2": _GPT,
    "openai-gpt": _GPT | {"tokens": "~tokens_embed", "backbone/positions": "~positions_embed"},
    "bert": _ENCODER
    | {
        "lm/transform": "cls.predictions.transform.dense",
        "lm/norm": "cls.predictions.transform.LayerNorm",
        "lm": "cls.predictions.decoder",
        "order": "cls.seq_relationship",
    },
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": _EMBEDDINGS
    | {
        **{
            f"backbone/layer_#/attention/{third}": f"~transformer.layer.#.attention.{third[0]}_lin" for third in _THIRDS
        },
        "backbone/layer_#/attention/output": "~transformer.layer.#.attention.out_lin",
        "backbone/layer_#/attention_norm": "~transformer.layer.#.sa_layer_norm",
        "backbone/layer_#/mlp/up": "~transformer.layer.#.ffn.lin1",
        "backbone/layer_#/mlp/down": "~transformer.layer.#.ffn.lin2",
        "backbone/layer_#/mlp_norm": "~transformer.layer.#.output_layer_norm",
        "lm/transform": "vocab_transform",
        "lm/norm": "vocab_layer_norm",
        "lm": "vocab_projector",
    },
}
_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|(position|token_type)_ids$")


class Place(NamedTuple):
    names: list[str]  # BERT's output bias has two, of which the last is the one that is saved
    transposed: bool
    third: int | None  # GPT keeps queries, keys and values side by side


class Naming:
    """For a model_type and the ending of a class's name, such as ForTokenClassification."""

    def __init__(self, kind: str, ending: str) -> None:
        family, self._modules = FAMILIES[kind], dict(_MODULES[kind])
        self._prefix, self._bare, self._is_gpt = f"{family.prefix}.", ending == "Model", family.base.family == "gpt"
        self._modules["head/linear"] = "qa_outputs" if ending == "ForQuestionAnswering" else "classifier"
        if ending == "ForSequenceClassification" and self._is_gpt:
            self._modules["head/linear"] = "score"
        elif ending == "ForSequenceClassification" and family.prefix == "roberta":
            self._modules |= {"pooler": "classifier.dense", "head/linear": "classifier.out_proj"}
        elif ending in ("ForSequenceClassification", "ForMultipleChoice") and kind == "distilbert":
            self._modules["pooler"] = "pre_classifier"

    def place(self, ours: str) -> Place | None:
        module, _, leaf = ours.rpartition("/")
        layer = re.search(r"(?<=layer_)\d+", module)
        if (theirs := self._modules.get(re.sub(r"(?<=layer_)\d+", "#", module))) is None:
            return None
        name = f"{theirs.replace('#', layer[0] if layer else '')}.{'bias' if leaf == 'bias' else 'weight'}"
        names = list(dict.fromkeys([name, name.replace(".decoder.bias", ".bias")]))
        third = _THIRDS.index(module.split("/")[-1]) if "c_attn" in name else None
        return Place(names, leaf == "kernel" and not (self._is_gpt and layer), third)  # GPT's blocks store as Flax does

    def read(
        self, tensors: Mapping[str, np.ndarray], shapes: Params, required: set[str], source: str
    ) -> tuple[Params, list[str]]:
        """Returns the parts of `shapes` that the tensors provide in full, and the names of the unused tensors."""
        spelt = {self._plain(name): name for name in tensors if not _BUFFERS.search(name)}
        flat, used, faults = {}, set(), {}
        for ours, shape in flatten(shapes).items():
            if (place := self.place(ours)) is None:
                continue
            names = [spelt[name] for name in map(self._plain, place.names) if name in spelt]
            used.update(names)
            wanted = (*shape.shape[:-1], shape.shape[-1] * (1 if place.third is None else 3))[
                :: -1 if place.transposed else 1
            ]
            if place.names == ["score.bias"]:  # GPT's classifiers have none
                flat[ours] = np.zeros(wanted, np.float32)
            elif not names or tensors[names[0]].shape != wanted:
                fault = f"is {tensors[names[0]].shape}, not {wanted}" if names else "is missing"
                faults[f"{names[0] if names else self._full(place.names[-1])} {fault}"] = ours.split("/")[0]
                required = required | {ours.split("/")[0]} if names else required
            else:
                tensor = tensors[names[0]].T if place.transposed else tensors[names[0]]
                tensor = tensor if place.third is None else np.split(tensor, 3, axis=-1)[place.third]
                flat[ours] = np.ascontiguousarray(tensor, np.float32)
        params, unused = unflatten(flat), sorted(set(spelt.values()) - used)
        listed = [fault for fault, part in faults.items() if part in required or part in params]
        listed += [f"{name} is not expected" for name in unused if re.search(r"(^|\.)(h|layer)\.\d|embeddings\.", name)]
        more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
        require(not listed, f"The weights of {source} do not fit its config.json: {'; '.join(listed[:8])}{more}.")
        return params, unused

    def write(self, params: Params, tied: bool) -> tuple[dict[str, np.ndarray], list[str]]:
        """Returns transformers' tensors, and the names of our parts that its class does not have."""
        pieces: dict[str, dict[int, np.ndarray]] = {}
        left_out = set()
        for ours, leaf in flatten(params).items():
            if (place := self.place(ours)) is None:
                left_out.add(ours.split("/")[0])
                continue
            for name in set(place.names[-1:] if tied else place.names) - {"score.bias"}:
                pieces.setdefault(self._full(name), {})[place.third or 0] = (
                    np.asarray(leaf).T if place.transposed else leaf
                )
        joined = {name: np.concatenate([parts[i] for i in sorted(parts)], axis=-1) for name, parts in pieces.items()}
        return joined, sorted(left_out)

    def find(self, tensors: Mapping[str, np.ndarray], ours: str) -> str | None:
        wanted = self._plain(self.place(ours).names[0])  # type: ignore[union-attr]
        return next((name for name in tensors if self._plain(name) == wanted), None)

    def _plain(self, name: str) -> str:
        """Files differ in the prefix, and old ones call a norm's parameters gamma and beta."""
        name = name.removeprefix("~").removeprefix(self._prefix)
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))

    def _full(self, name: str) -> str:
        return name.replace("~", "" if self._bare else self._prefix)

"""Converting between transformers' tensors and our parameters."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gptbert.errors import require
from gptbert.hub.family import Family
from gptbert.store.weights import Params, flatten, unflatten

_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|(position|token_type)_ids$|\.inv_freq$")


class Place(NamedTuple):
    names: list[str]  # BERT's output bias has two, of which the last is the one that is saved
    transposed: bool
    piece: int  # of the tensor, which may hold several of ours
    pieces: int


class Naming:
    """For the ending of a class's name, such as ForTokenClassification, and a model with that many attention heads."""

    def __init__(self, family: Family, ending: str, heads: int) -> None:
        modules = {**family.modules, **family.classes.get(ending, {})}
        self._family, self._bare, self._prefix = family, ending == "Model", f"{modules.pop('~', family.prefix)}."
        self._groups = heads if family.by_head else 1
        self._modules = {ours: (theirs, 0, 1) for ours, theirs in modules.items()}
        for together, theirs in family.block.items():
            for piece, ours in enumerate(pieces := together.split()):
                self._modules[f"backbone/layer_#/{ours}"] = (f"{family.layer}.{theirs}", piece, len(pieces))

    def place(self, ours: str) -> Place | None:
        module, _, leaf = ours.rpartition("/")
        layer = re.search(r"(?<=layer_)\d+", module)
        if (found := self._modules.get(re.sub(r"(?<=layer_)\d+", "#", module))) is None:
            return None
        name = f"{found[0].replace('#', layer[0] if layer else '')}.{'bias' if leaf == 'bias' else 'weight'}"
        names = list(dict.fromkeys([name, name.replace(".decoder.bias", ".bias")]))
        return Place(names, leaf == "kernel" and not (self._family.inputs_first and layer), *found[1:])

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
            wanted = (*shape.shape[:-1], shape.shape[-1] * place.pieces)[:: -1 if place.transposed else 1]
            if not names or tensors[names[0]].shape != wanted:
                fault = f"is {tensors[names[0]].shape}, not {wanted}" if names else "is missing"
                faults[f"{names[0] if names else self._full(place.names[-1])} {fault}"] = ours.split("/")[0]
                required = required | {ours.split("/")[0]} if names else required
            else:
                tensor = tensors[names[0]].T if place.transposed else tensors[names[0]]
                piece = self._split(tensor, place.pieces)[..., place.piece, :].reshape(shape.shape)
                flat[ours] = np.ascontiguousarray(piece, np.float32)
        params, unused = unflatten(flat), sorted(set(spelt.values()) - used)
        listed = [fault for fault, part in faults.items() if part in required or part in params]
        listed += [
            f"{name} is not expected" for name in unused if re.search(r"(^|\.)(h|layers?)\.\d|embeddings\.", name)
        ]
        more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
        require(not listed, f"The weights of {source} do not fit its config.json: {'; '.join(listed[:8])}{more}.")
        return params, unused

    def write(self, params: Params, tied: bool) -> tuple[dict[str, np.ndarray], list[str]]:
        """Returns transformers' tensors, and the names of our parts that its class does not have."""
        together: dict[str, dict[int, np.ndarray]] = {}
        transposed, left_out = set(), set()
        for ours, leaf in flatten(params).items():
            if (place := self.place(ours)) is None:
                left_out.add(ours.split("/")[0])
                continue
            for name in map(self._full, place.names[-1:] if tied else place.names):
                together.setdefault(name, {})[place.piece] = np.asarray(leaf)
                transposed |= {name} if place.transposed else set()
        joined = {name: self._joined([parts[i] for i in range(len(parts))]) for name, parts in together.items()}
        return {name: each.T if name in transposed else each for name, each in joined.items()}, sorted(left_out)

    def _split(self, tensor: np.ndarray, pieces: int) -> np.ndarray:
        return tensor.reshape(*tensor.shape[:-1], self._groups if pieces > 1 else 1, pieces, -1)

    def _joined(self, pieces: list[np.ndarray]) -> np.ndarray:
        leading, groups = pieces[0].shape[:-1], self._groups if len(pieces) > 1 else 1
        return np.stack([piece.reshape(*leading, groups, -1) for piece in pieces], axis=-2).reshape(*leading, -1)

    def find(self, tensors: Mapping[str, np.ndarray], ours: str) -> str | None:
        wanted = self._plain(self.place(ours).names[0])  # type: ignore[union-attr]
        return next((name for name in tensors if self._plain(name) == wanted), None)

    def _plain(self, name: str) -> str:
        """Files differ in the prefix, and old ones call a norm's parameters gamma and beta."""
        name = name.removeprefix("~").removeprefix(self._prefix)
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))

    def _full(self, name: str) -> str:
        return name.replace("~", "" if self._bare else self._prefix)

"""Next-token prediction on packed documents."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from gptbert.data.tokens.layout import END
from gptbert.data.tokens.order import Windows
from gptbert.data.tokens.stream import Stream
from gptbert.errors import require
from gptbert.nn.config import Config
from gptbert.nn.network import Network
from gptbert.settings import check_fields, setting
from gptbert.tasks.base import Batch, Layout, Objective, Term
from gptbert.tasks.objectives.documents import ISOLATION_HELP, isolated, require_documents
from gptbert.tasks.parts import ModelParts
from gptbert.text.tokenizer import document_opening


@dataclasses.dataclass(frozen=True, kw_only=True)
class Causal(Objective):
    """Predicts each token from those before it, or from those after it if attention runs right to left."""

    isolate_documents: bool = setting(False, ISOLATION_HELP)
    uses_boundaries = False

    def __post_init__(self) -> None:
        check_fields(self)

    def adapt(self, model: ModelParts) -> ModelParts:
        _require_one_way(model.config)
        return model.with_config(family="gpt", masks_from_previous=False)

    def check(self, layout: Layout, stream: Stream) -> None:
        _require_one_way(layout.config)
        if self.isolate_documents:
            require_documents(stream)

    def batch(self, windows: Windows, layout: Layout) -> Batch:
        ids, flags, lengths_B = windows.read(layout.seq_len + 1)
        forward = layout.config.attention == "causal"
        inputs, targets = (np.s_[:, :-1], np.s_[:, 1:]) if forward else (np.s_[:, 1:], np.s_[:, :-1])
        batch = {"tokens": ids[inputs], "targets": ids[targets], "lengths": lengths_B - 1}
        if forward and (opening := document_opening(layout.tokenizer)):
            # A model with its own BOS token predicts the end token, and then reads the BOS in its place.
            batch["tokens"] = np.where(flags[:, :-1] & END > 0, opening[-1], batch["tokens"])
        if self.isolate_documents:
            # An end token goes with the document that it predicts into, so both settings score the same targets.
            batch |= isolated(flags[:, :-1] & END > 0)
        return batch

    def loss(self, network: Network, batch: Batch) -> dict[str, Term]:
        tokens_BT, lengths_B = batch["tokens"], batch["lengths"]
        states_BTD = network(
            tokens_BT, lengths_B, documents_BT=batch.get("documents"), positions_BT=batch.get("positions")
        )
        real_BT = jnp.arange(tokens_BT.shape[1]) < lengths_B[:, None]
        total, _ = network.token_losses(states_BTD, batch["targets"], real_BT)
        return {"token_loss": Term(total, real_BT.sum())}


def _require_one_way(config: Config) -> None:
    require(
        config.attention != "bidirectional",
        "With bidirectional attention a position sees the token it predicts. Use masked LM, or make the model a "
        "decoder with --attention causal. In Python, give attention='causal' to with_config or preset.",
    )

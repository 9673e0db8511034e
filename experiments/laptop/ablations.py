"""The papers' ablations, on the protocol of protocol.py. Each takes from 10 to 75 CPU-minutes.

    python experiments/laptop/ablations.py NAME

The tables share their runs. With two seeds in place of three, an interval is more than three times as wide.
"""

import itertools
import math
from typing import Any

import protocol
from papers import Arguments, cove_translation, tabulate
from protocol import BERT, CHINESE_BERT, GPT, Arm, Run, compare

import gptbert as gb


def laptop_measures(arguments: Arguments) -> gb.Table:
    """The contrast that chose the protocol's measures."""
    arms: dict[str, Arm] = {}
    contrasts = []
    for name, run in {"GPT": GPT, "BERT": BERT, "Chinese BERT": CHINESE_BERT}.items():
        arms |= {name: Arm(run), f"{name}, not pretrained": Arm(run, pretrained=False)}
        contrasts.append((name, f"{name}, not pretrained"))
    return compare(arguments, "model", arms, contrasts).show(title="Does pretraining help?")


def gpt1_ablations(arguments: Arguments) -> gb.Table:
    arms = {
        "full": Arm(GPT),
        "no pretraining": Arm(GPT, pretrained=False),
        "no auxiliary LM": Arm(GPT, task={"lm_weight": 0}),
        "LSTM": Arm(Run("lstm", "lstm")),
    }
    contrasts = [("full", other) for other in list(arms)[1:]]
    table = compare(arguments, "method", arms, contrasts, ["tagging", "probe", "BLiMP", "loss"])
    return table.show(title="GPT-1, Table 5").noting(
        "The Transformer is pretrained with Muon, and the LSTM with AdamW."
    )


def gpt1_layers(arguments: Arguments) -> gb.Table:
    arms = {str(count): Arm(GPT, fine_tuning={"transfer_layers": count}) for count in (0, 1)} | {"2": Arm(GPT)}
    table = compare(arguments, "layers", arms, [("1", "0"), ("2", "1"), ("2", "0")], ["tagging"])
    return table.show(title="GPT-1, Figure 2: layers transferred").noting("0 is the embeddings alone.")


def gpt1_zero_shot(arguments: Arguments) -> gb.Table:
    *early, last = protocol.CHECKPOINTS
    arms = {str(step): Arm(GPT, step=step) for step in early} | {str(last): Arm(GPT)}
    table = compare(arguments, "step", arms, [(str(last), str(early[0])), (str(last), str(early[-1]))], ["BLiMP"])
    return table.show(title="GPT-1, Figure 2: zero-shot scores over pretraining")


def bert_objectives(arguments: Arguments) -> gb.Table:
    """encoder_or_decoder.py compares MLM with a left-to-right model, with nothing else changed."""
    arms = {
        "BERT": Arm(BERT),
        "no NSP": Arm(Run("bert-no-nsp", "bert", masking={"sentence_task": "none"})),
        "left to right": Arm(GPT),
        "left to right + BiLSTM": Arm(GPT, task={"head_kind": "bilstm"}),
    }
    table = compare(arguments, "method", arms, [("BERT", "no NSP"), ("left to right + BiLSTM", "left to right")])
    return table.show(title="BERT, Table 5").noting(
        "Left to right is the GPT of the other tables. It also differs from BERT in preset, learning rate and "
        "auxiliary loss, so this table does not compare their objectives."
    )


def bert_size(arguments: Arguments) -> gb.Table:
    arms = {
        "1/64/2": Arm(Run("bert-1-64", "bert", {"layers": 1, "width": 64, "heads": 2, "init_std": 0.112})),
        "2/128/4": Arm(BERT),
        "4/128/4": Arm(Run("bert-4-128", "bert", {"layers": 4})),
    }
    contrasts = [("2/128/4", "1/64/2"), ("4/128/4", "2/128/4")]
    table = compare(arguments, "size", arms, contrasts, ["tagging", "probe", "loss"])
    return table.show(title="BERT, Table 6").noting("A size is layers/hidden size/heads.")


def bert_features(arguments: Arguments) -> gb.Table:
    bert, best = Arm(BERT), "all layers side by side"
    arms = {"fine-tuned": bert, "embeddings": bert.frozen(head_layers=(0,)), "last": bert.frozen()}
    arms[best] = bert.frozen(head_layers=(0, 1, 2))
    contrasts = [("fine-tuned", best), (best, "last"), ("last", "embeddings")]
    table = compare(arguments, "features", arms, contrasts, ["tagging"]).show(title="BERT, Table 7")
    return table.noting("Frozen features are read by a linear layer, where the paper has a BiLSTM.")


def bert_mask_mix(arguments: Arguments) -> gb.Table:
    arms = {  # gb.Masked's mix is masked, random, kept
        "80/10/10": Arm(BERT),
        "100/0/0": Arm(Run("bert-100-0-0", "bert", masking={"mix": (1, 0, 0)})),
        "0/0/100": Arm(Run("bert-0-0-100", "bert", masking={"mix": (0, 1, 0)})),
    }
    table = compare(arguments, "mix", arms, [("80/10/10", "100/0/0"), ("80/10/10", "0/0/100")])
    return table.show(title="BERT, Table 8").noting("A mix is masked/kept/random, in percent.")


def masking_units(arguments: Arguments) -> gb.Table:
    arms, contrasts = {}, []
    for language, unit in itertools.product(("English", "Chinese"), ("token", "word", "ngram")):
        run = Run(f"bert-{language.lower()}-{unit}", "bert", masking={"unit": unit}, language=language)
        arms[f"{language}, {unit}"] = Arm(BERT if (language, unit) == ("English", "token") else run)
        contrasts += [(f"{language}, {unit}", f"{language}, token")] * (unit != "token")
    table = compare(arguments, "unit", arms, contrasts, ["tagging", "probe", "loss"]).show(title="Masking units")
    return table.noting("Each loss is under the row's own masking, so it shows how hard that unit is to predict.")


class Translation(Run):
    def pretrain(self, arguments: Arguments, seed: int) -> gb.Result:
        tokens = math.prod(protocol.PRETRAINING[name] for name in ("steps", "batch_size", "seq_len"))
        own: Any = {"batch_size": 64, "lr": 5e-3, "seed": seed, "out": self.folder(arguments, seed)}
        return cove_translation.at_budget(f"{arguments.data}/multi30k", self.config, tokens, **own)


def elmo_comparison(arguments: Arguments) -> gb.Table:
    arguments.require("multi30k/train.*")
    runs = {"CoVe": Translation("cove", "cove"), "ELMo": Run("elmo", "elmo"), "GPT": GPT, "BERT": BERT}
    arms = {name: Arm(run) for name, run in runs.items()}
    table = compare(arguments, "model", arms, [("ELMo", "CoVe"), ("BERT", "ELMo")]).show(title="At an equal budget")
    return table.noting(
        "The budget is equal in tokens read by the encoder, and not in parameters or FLOPs.",
        "CoVe reads Multi30k's image captions. The Transformers are pretrained with Muon, and the others with AdamW.",
    )


TABLES = [laptop_measures, gpt1_ablations, gpt1_layers, gpt1_zero_shot, bert_objectives, bert_size, bert_features]
TABLES += [bert_mask_mix, masking_units, elmo_comparison]

if __name__ == "__main__":
    tabulate({table.__name__: (table, table in (gpt1_layers, gpt1_zero_shot)) for table in TABLES})

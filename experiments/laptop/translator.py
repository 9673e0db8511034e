"""CoVe's translator at a third of its size, on Multi30k. About 25 minutes on two CPU cores.

python experiments/laptop/translator.py
"""

from papers import Arguments, cove_translation, tabulate

import gptbert as gb


def experiment(arguments: Arguments) -> gb.Table:
    arguments.require("multi30k/train.*", "multi30k/test_2016_flickr.*")
    arch, out = gb.preset("cove-tiny", vocab_size=8192), f"{arguments.out}/pretrained/translator"
    run = cove_translation.at_budget(f"{arguments.data}/multi30k", arch, 6_144_000, batch_size=64, lr=5e-3, out=out)
    return cove_translation.scored(arguments, run).noting(
        "96 cells in each direction, where the paper has 300, over learned vectors in place of GloVe's."
    )


if __name__ == "__main__":
    tabulate(experiment, seeds=1)

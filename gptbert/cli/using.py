"""The commands that use a language model."""

import argparse
import sys
from typing import Any

import numpy as np

from gptbert.cli.flags import Action, Flags, add_flags
from gptbert.cli.inputs import MODEL_HELP, add_inputs, take_inputs, take_model
from gptbert.cli.opening import chosen_changes, chosen_step
from gptbert.cli.printing import visible
from gptbert.cli.streaming import chunks, write_vectors
from gptbert.data.datasets.examples import Example, read_examples
from gptbert.data.datasets.templates import unescaped
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.hub.exporting import DTYPES, export_model
from gptbert.hub.run_records import read_run
from gptbert.inference import embedding
from gptbert.inference.embedding import Embeddings, Features
from gptbert.inference.runner import Runner
from gptbert.inference.sampling import Decoding
from gptbert.store.files import as_path, output_file
from gptbert.tasks.prompts import SPECIAL_TOKENS_HELP


def _add_prompts(parser: argparse.ArgumentParser, help: str) -> None:
    add_inputs(parser, help)
    parser.add_argument("--special-tokens", action=argparse.BooleanOptionalAction, help=SPECIAL_TOKENS_HELP)


def generate(parser: argparse.ArgumentParser) -> Action:
    _add_prompts(parser, "The prompts. With a single prompt, the text is printed while it is generated.")
    add_flags(parser, "decoding (in Python, Model.generate)", Decoding)
    out, as_json = sys.stdout, "--json" in parser.get_default("arguments")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        prompts: Any = take_inputs(flags)
        flags["stop"] = [unescaped(stop) for stop in flags.get("stop", ())]
        streams, unprinted = len(prompts) == 1 and not as_json, list(prompts)

        def show(number: int, text: str) -> None:
            print(unprinted[number] + text, end="", file=out, flush=True)
            unprinted[number] = ""

        texts = take_model(flags).generate(prompts, on_text=show if streams else None, **flags)
        return {"texts": texts}, unprinted[0] if streams else "\n\n".join(map(str.__add__, prompts, texts))

    return act


def score(parser: argparse.ArgumentParser) -> Action:
    _add_prompts(parser, "The texts. A bidirectional model such as BERT gives their pseudo-log-likelihood.")
    parser.add_argument(
        "--context",
        default="",
        help="The text before each scored text. Include the space between the two. In Python: contexts.",
    )

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        texts: Any = take_inputs(flags)
        found = take_model(flags).score(texts, flags.pop("context"), **flags)
        lines = [f"{each['log_probability']:.4f}\t{text}" for each, text in zip(found, texts, strict=True)]
        return {"scores": found}, "\n".join(lines)

    return act


def fill_mask(parser: argparse.ArgumentParser) -> Action:
    _add_prompts(parser, "Texts that contain [MASK].")
    parser.add_argument("--top-k", type=int, metavar="N", help="The number of predictions for each mask. [5]")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        texts: Any = take_inputs(flags)
        predictions, lines = take_model(flags).fill_mask(texts, **flags), []
        for text, masks in zip(texts, predictions, strict=True):
            lines.append(text)
            for each in masks:
                lines.append("  " + ", ".join(f"{visible(g['token'])} {g['probability']:.4f}" for g in each))
        return {"predictions": predictions}, "\n".join(lines)

    return act


def embed(parser: argparse.ArgumentParser) -> Action:
    add_inputs(parser, "The texts.", files=True)
    add_flags(parser, "embeddings (in Python, Model.embed)", Features)
    parser.add_argument("--out", help="Write the pooled embeddings to this .npy file instead of printing them.")
    as_json = "--json" in parser.get_default("arguments")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        out = output_file(flags.pop("out"), [".npy"]) if "out" in flags else None
        require(
            not out or flags.get("pooling") not in ("token", "word"), "--out holds a vector for each text; use --json."
        )
        require(as_json or not flags.get("attention"), "Attention weights are printed only with --json; add it.")
        given = take_inputs(flags)
        if isinstance(given, Source):
            examples = read_examples(given)
        else:
            examples = [Example((text,), None, f"Text {number}") for number, text in enumerate(given, 1)]
        runner, features = Runner(take_model(flags), flags.pop("batch_size", None)), Features(**flags)
        parts = (embedding.embed(runner, chunk, features) for chunk in chunks(examples))
        result: dict[str, Any] = {}

        def gathered(part: Embeddings) -> Any:
            for name, values in vars(part).items():
                if as_json and values is not None:
                    result.setdefault(name, []).extend(np.asarray(each).tolist() for each in values)
            return part.vectors

        if out:
            rows, width = write_vectors(out, map(gathered, parts))
            return result | {"out": str(out)}, f"{rows:,} vectors of {width:,} numbers are in {out}."
        vectors = [each for part in parts for each in gathered(part)]
        blocks = ("\n".join(" ".join(f"{x:.5g}" for x in row) for row in np.atleast_2d(each)) for each in vectors)
        return result, "" if as_json else ("\n\n" if vectors[0].ndim > 1 else "\n").join(blocks)

    return act


def export(parser: argparse.ArgumentParser) -> Action:
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    parser.add_argument("--out", required=True, help="An empty or a new folder for the files. In Python: folder.")
    parser.add_argument(
        "--no-head",
        dest="head",
        action="store_false",
        help="Export without the fine-tuned head. In Python: head=False.",
    )
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="The type of the stored weights. [float32, or the original type of a released model]",
    )

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        out, source = flags["out"], as_path(flags["model"])
        model = take_model(flags)
        run = None if chosen_changes() else read_run(source, chosen_step())  # its scores are not a changed model's
        export_model(model, out, flags.get("head", True), flags.get("dtype"), run)
        return {"out": out}, f"transformers can load the model from {out}. Its model card is README.md."

    return act

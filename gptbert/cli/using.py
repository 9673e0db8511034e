"""The commands that use a language model."""

import argparse
import sys
from typing import Any

import numpy as np

from gptbert.cli.flags import Action, Flags, add_flags
from gptbert.cli.inputs import add_inputs, take_inputs, take_model
from gptbert.cli.streaming import chunks, write_vectors
from gptbert.data.datasets.examples import Example, read_examples
from gptbert.data.datasets.templates import unescaped
from gptbert.data.io.source import Source
from gptbert.errors import require
from gptbert.hub.exporting import DTYPES
from gptbert.inference.embedding import Embeddings, Features
from gptbert.inference.sampling import Decoding
from gptbert.store.files import output_file


def generate(parser: argparse.ArgumentParser) -> Action:
    add_inputs(parser, "Prompts. A single one's continuation appears as it is written.")
    add_flags(parser, "decoding", Decoding)
    out, as_json = sys.stdout, "--json" in parser.get_default("arguments")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        prompts: Any = take_inputs(flags)
        flags["stop"] = [unescaped(stop) for stop in flags.get("stop", ())]
        streams, unsaid = len(prompts) == 1 and not as_json, list(prompts)

        def show(number: int, piece: str) -> None:
            print(unsaid[number] + piece, end="", file=out, flush=True)
            unsaid[number] = ""

        texts = take_model(flags).generate(prompts, on_text=show if streams else None, **flags)
        return {"texts": texts}, unsaid[0] if streams else "\n\n".join(map(str.__add__, prompts, texts))

    return act


def score(parser: argparse.ArgumentParser) -> Action:
    add_inputs(parser, "Texts. A bidirectional model gives their pseudo-log-likelihood.")
    parser.add_argument("--context", default="", help="What comes before each text; keep the space between them.")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        texts: Any = take_inputs(flags)
        found = take_model(flags).score(texts, flags.pop("context"), **flags)
        lines = [f"{each['log_probability']:.4f}\t{text}" for each, text in zip(found, texts, strict=True)]
        return {"scores": found}, "\n".join(lines)

    return act


def fill_mask(parser: argparse.ArgumentParser) -> Action:
    add_inputs(parser, "Texts that hold [MASK].")
    parser.add_argument("--top-k", type=int, metavar="N", help="Guesses for each mask. [5]")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        texts: Any = take_inputs(flags)
        predictions, lines = take_model(flags).fill_mask(texts, **flags), []
        for text, masks in zip(texts, predictions, strict=True):
            lines += [text, *("  " + ", ".join(f"{g['token']} {g['probability']:.4f}" for g in each) for each in masks)]
        return {"predictions": predictions}, "\n".join(lines)

    return act


def embed(parser: argparse.ArgumentParser) -> Action:
    add_inputs(parser, "Texts.", files=True)
    add_flags(parser, "features", Features)
    parser.add_argument("--out", help="A .npy file for pooled vectors, which are then not printed.")
    as_json = "--json" in parser.get_default("arguments")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        out = output_file(flags.pop("out"), [".npy"]) if "out" in flags else None
        require(
            not out or flags.get("pooling") not in ("token", "word"), "--out holds a vector for each text; use --json."
        )
        require(as_json or not flags.get("attention"), "Attention weights are printed only with --json; add it.")
        given = take_inputs(flags)
        examples = read_examples(given) if isinstance(given, Source) else [Example((text,)) for text in given]
        model = take_model(flags)
        parts = (model.embed([example.texts for example in chunk], **flags) for chunk in chunks(examples))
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
    parser.add_argument("--model", required=True, help="A run, a folder or a hub name.")
    parser.add_argument("--out", required=True, help="An empty or a new folder.")
    parser.add_argument("--no-head", dest="head", action="store_false", help="Leave a fine-tuned head out.")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="By default float32, or the type that released weights came in."
    )

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        out = flags.pop("out")
        take_model(flags).export(out, **flags)
        return {"out": out}, f"transformers can load the model from {out}."

    return act

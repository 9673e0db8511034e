"""The commands that use a trained model."""

import argparse
from typing import Any

from gptbert.cli.flags import Action, Flags
from gptbert.model import load


def _add_inputs(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("texts", nargs="+", help=help)
    parser.add_argument("--model", required=True, help="A run, a folder or a hub name.")


def generate(parser: argparse.ArgumentParser) -> Action:
    _add_inputs(parser, "Prompts.")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="[32]")
    parser.add_argument("--temperature", type=float, metavar="X", help="0 is greedy. [1]")
    parser.add_argument("--seed", type=int, metavar="N", help="[0]")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        prompts = flags.pop("texts")
        texts = load(flags.pop("model")).generate(prompts, **flags)
        return {"texts": texts}, "\n\n".join(prompt + text for prompt, text in zip(prompts, texts, strict=True))

    return act


def fill_mask(parser: argparse.ArgumentParser) -> Action:
    _add_inputs(parser, "Texts that hold [MASK].")
    parser.add_argument("--top-k", type=int, metavar="N", help="Guesses for each mask. [5]")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        predictions, lines = load(flags.pop("model")).fill_mask(**flags), []
        for text, masks in zip(flags["texts"], predictions, strict=True):
            lines += [
                text,
                *("  " + ", ".join(f"{g['token']} {g['probability']:.4f}" for g in guesses) for guesses in masks),
            ]
        return {"predictions": predictions}, "\n".join(lines)

    return act


def predict(parser: argparse.ArgumentParser) -> Action:
    _add_inputs(parser, "Texts; a tab divides the two of a pair.")

    def act(flags: Flags) -> tuple[dict[str, Any], str]:
        found = load(flags["model"]).predict([text.split("\t", 1) for text in flags["texts"]])
        return {"predictions": found}, "\n".join(
            f"{each['label']}\t{each['probabilities'][each['label']]:.4f}" for each in found
        )

    return act

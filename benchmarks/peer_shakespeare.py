"""A plain PyTorch loop with nanoGPT's CPU recipe: characters, 4 layers of width 128, 2,000 steps of 12 x 64."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

LAYERS, HEADS, WIDTH, LENGTH, ROWS, STEPS, WARMUP = 4, 4, 128, 64, 12, 2000, 100


def matrix(rows: int, columns: int, scale: float = 1.0) -> Any:
    return nn.Parameter(torch.randn(rows, columns) * 0.02 * scale)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shrunk = (2 * LAYERS) ** -0.5
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.output = matrix(WIDTH, 3 * WIDTH), matrix(WIDTH, WIDTH, shrunk)
        self.up, self.down = matrix(WIDTH, 4 * WIDTH), matrix(4 * WIDTH, WIDTH, shrunk)

    def forward(self, x: Any) -> Any:
        q, k, v = (self.norms[0](x) @ self.qkv).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = (
            x
            + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2) @ self.output
        )
        return x + functional.gelu(self.norms[1](x) @ self.up) @ self.down


class Loss(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = matrix(vocabulary, WIDTH), matrix(LENGTH, WIDTH)
        self.body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))

    def forward(self, windows: Any) -> Any:
        logits = self.body(functional.embedding(windows[:, :-1], self.tokens) + self.positions) @ self.tokens.T
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def share_of_peak(done: int) -> float:
    cosine = (1 + math.cos(math.pi * (done - WARMUP) / (STEPS - WARMUP))) / 2
    return (done + 1) / WARMUP if done < WARMUP else 0.1 + 0.9 * cosine


def main(text: Path, form: str, precision: str, seed: int, out: Path) -> None:
    torch.manual_seed(seed)
    characters, ids = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8).unique(return_inverse=True)
    cut, model = len(ids) * 9 // 10, Loss(len(characters))
    train, held_out = ids[:cut].unfold(0, LENGTH + 1, 1), ids[cut:].unfold(0, LENGTH + 1, LENGTH)
    groups = [
        {"params": [each for each in model.parameters() if each.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)
    forward = torch.compile(model) if form == "compiled" else model
    for _ in range(STEPS):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = forward(train[torch.randint(len(train), (ROWS,))])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        loss = sum(model(windows).item() * len(windows) for windows in held_out.split(32)) / len(held_out)
    out.mkdir(parents=True)
    torch.save(model.state_dict(), out / "model.pt")
    print(json.dumps({"metrics": {"loss": loss}}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for argument, kind in {"text": Path, "form": str, "--precision": str, "--seed": int, "--out": Path}.items():
        parser.add_argument(argument, type=kind)
    main(**vars(parser.parse_args()))

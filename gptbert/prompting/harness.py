"""A model as a backend of lm-evaluation-harness. Run as a module, it is that harness's command line."""

from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

from gptbert.console import note
from gptbert.errors import require
from gptbert.inference.caching import require_causal
from gptbert.inference.runner import Runner
from gptbert.inference.sampling import Decoding
from gptbert.model import Model, as_model
from gptbert.prompting.engine import Engine
from gptbert.store.files import PathLike
from gptbert.tasks.parts import evaluation_length
from gptbert.tasks.prompts import encode_pair
from gptbert.text.tokenizer import prompt_opening

_GENERATION = {"until", "max_gen_toks", "max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "num_beams"}


@register_model("gptbert")
class HarnessModel(TemplateLM):
    def __init__(
        self,
        pretrained: PathLike | Model,
        batch_size: Any = None,
        seed: int = 0,
        device: Any = None,
        max_batch_size: Any = None,
        max_length: int | None = None,
    ) -> None:
        """The harness passes `device` and `max_batch_size` to every backend; JAX chooses its own device."""
        super().__init__()
        model = as_model(pretrained)
        rows = int(batch_size) if str(batch_size).isdecimal() and int(batch_size) > 1 else None  # 1 is its default
        require_causal(model, "Prompted evaluation")
        length = max_length or evaluation_length(model)
        require(length <= model.config.context, f"max_length is over the model's context of {model.config.context}.")
        self._engine, self._seed = Engine(Runner(model, rows), length), seed

    @property
    def eot_token_id(self) -> int:
        return self._engine.tokenizer.special("end")

    @property
    def prefix_token_id(self) -> int:
        require(self._engine.opening, "This model has no token that opens a text, so every request needs a context.")
        return self._engine.opening[-1]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        tokenizer = self._engine.tokenizer
        return [*(() if add_special_tokens is False else prompt_opening(tokenizer)), *tokenizer.encode(string)]

    def _loglikelihood_tokens(self, requests: list[Any], **options: Any) -> list[tuple[float, bool]]:
        room, pairs = self._engine.room, []
        for _, context, continuation in requests:
            require(continuation, "A continuation has no tokens; fix the task.")
            ids, scored = (
                (*(context or [self.prefix_token_id]), *continuation)[-room:],
                min(len(continuation), room - 1),
            )
            pairs.append((ids[:-scored], ids[-scored:]))
        if cut := sum(len(continuation) >= room for _, _, continuation in requests):
            note(f"{cut:,} continuation(s) were longer than the context, so only their last tokens are scored.")
        return [(each.total, bool(each.likeliest.all())) for each in self._engine.score(pairs)] if pairs else []

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        found = self._engine.score_texts([request.args[0] for request in requests])
        return [sum(window.total for window in windows) for windows in found]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        groups: dict[Decoding, list[int]] = {}
        for number, request in enumerate(requests):
            groups.setdefault(self._decoding(request.args[1]), []).append(number)
        texts: dict[int, str] = {}
        for decoding, numbers in groups.items():
            room = self._engine.context - decoding.max_new_tokens
            prompts = [
                encode_pair(self._engine.tokenizer, requests[number].args[0], "", room).context for number in numbers
            ]
            texts |= zip(numbers, self._engine.generate(prompts, decoding), strict=True)
        return [texts[number] for number in range(len(requests))]

    def _decoding(self, options: dict[str, Any]) -> Decoding:
        require(
            options.keys() <= _GENERATION,
            f"The task sets {', '.join(options.keys() - _GENERATION)}, which is not supported.",
        )
        until, sampling = options.get("until") or (), {"temperature": 0}
        if options.get("do_sample", bool(options.get("temperature"))):
            sampling = {name: options[name] for name in ("temperature", "top_k", "top_p") if options.get(name)}
        return Decoding(
            max_new_tokens=options.get(
                "max_gen_toks", options.get("max_new_tokens", min(256, self._engine.context // 2))
            ),
            stop=tuple(filter(None, [until] if isinstance(until, str) else until)),
            beams=options.get("num_beams", 1),
            seed=self._seed,
            **sampling,  # type: ignore[arg-type]
        )


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()

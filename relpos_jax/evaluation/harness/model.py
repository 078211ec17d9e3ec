"""A run as a model of lm-evaluation-harness. It tokenizes, truncates and stops as the transformers backend does."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from relpos_jax.errors import RelposError, needs_extra
from relpos_jax.evaluation.likelihood import Likelihoods, Request, padded_length
from relpos_jax.model.generate import draw, generate
from relpos_jax.runs.loading import Run
from relpos_jax.runs.progress import progress_bar

with needs_extra("harness", "lm-evaluation-harness"):
    from lm_eval import utils
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

_REQUESTS_AT_A_TIME = 512
_CACHED_TOKENS, _MOST_ROWS = 2**14, 16


class _Options(NamedTuple):
    steps: int
    until: tuple[str, ...]
    temperature: float
    top_k: int | None

    @classmethod
    def of(cls, given: dict[str, Any]) -> "_Options":
        own = dict(normalize_gen_kwargs(given))
        temperature = own.pop("temperature", 1.0) * own.pop("do_sample")
        found = cls(own.pop("max_gen_toks"), tuple(filter(None, own.pop("until"))), temperature, own.pop("top_k", None))
        if unbuilt := [
            name for name, value in own.items() if value not in (None, 1) and (temperature or name != "top_p")
        ]:
            raise RelposError(f"The task asks for {unbuilt[0]} in generation, which is not built.")
        return found._replace(top_k=found.top_k or None)


class HarnessModel(TemplateLM):
    """`max_length` is the most tokens in a pass: a longer context loses its start."""

    def __init__(self, run: Run, max_length: int | None = None, check: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        model, config = run.model, run.model.config
        self._run, self._check, self._key = run, check, jax.random.key(0)
        self.max_length = max_length or run.context_length
        if max_length is None and config.decodes_through_a_cache and (config.memory_length or config.widest_window):
            # It reads any length, as it was made to: through its window, or one of the length that it trained with.
            window = config.widest_window or run.context_length
            model, self.max_length = model.clone(config=config.with_widest_window(window)), sys.maxsize
        self._model, self._likelihoods = model, Likelihoods(model, run.variables, run.most_positions)

    @property
    def eot_token_id(self) -> int:
        return next(iter(self._run.stop_tokens), self.prefix_token_id)

    @property
    def prefix_token_id(self) -> int:
        return self._run.tokenizer.start_token

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        tokenizer = self._run.tokenizer
        bare = tokenizer.plain_ids(string, False)
        has_a_bos = add_special_tokens is None and bare[:1] == [tokenizer.bos]
        return bare if has_a_bos or add_special_tokens is False else tokenizer.plain_ids(string, True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: object) -> list[tuple[float, bool]]:
        found = self._score([(context, continuation) for _, context, continuation in requests])
        for (texts, *_), result in zip(requests, found, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return found

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[tuple[list[int], list[int]]]:
            rolling = utils.get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return list(map(utils.make_disjoint_window, rolling))

        by_text = [windows(*each.args) for each in requests]
        found = iter(self._score([window for own in by_text for window in own]))
        return [sum(total for total, _ in itertools.islice(found, len(own))) for own in by_text]

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        requests = []
        for context, continuation in pairs:
            if len(continuation) > self.max_length:
                raise RelposError(
                    f"A continuation has {len(continuation):,} tokens, and max_length is {self.max_length:,}."
                )
            whole = (context or [self.prefix_token_id]) + continuation
            requests.append(Request(tuple(whole[-self.max_length - 1 : -1] or whole), tuple(continuation)))
        found: list[tuple[float, bool]] = []
        with progress_bar("Scoring requests", len(requests), leave=False) as bar:
            for first in range(0, len(requests), _REQUESTS_AT_A_TIME):
                self._check()
                losses = self._likelihoods.losses(requests[first : first + _REQUESTS_AT_A_TIME])
                found += [(-float(nats.sum(dtype=np.float64)), bool(correct.all())) for nats, correct in losses]
                bar.update(len(losses))
        return found

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        groups: dict[tuple[_Options, int], dict[int, list[int]]] = {}
        for i, (context, given) in enumerate(each.args for each in requests):
            options = _Options.of(given)
            if (room := self.max_length - options.steps) < 1:
                raise RelposError(
                    f"The task generates {options.steps} tokens, and max_length is only {self.max_length}."
                )
            prompt = self.tok_encode(context)[-room:] or [self.prefix_token_id]
            groups.setdefault((options, min(padded_length(len(prompt)), room)), {})[i] = prompt

        texts = {}
        with progress_bar("Generating", len(requests), leave=False) as bar:
            for (options, width), prompts in groups.items():
                rows = int(np.clip(_CACHED_TOKENS // (width + options.steps), 1, min(_MOST_ROWS, len(prompts))))
                for first in range(0, len(prompts), rows):
                    self._check()
                    own = dict(itertools.islice(prompts.items(), first, first + rows))
                    for i, tokens in zip(own, self._continue([*own.values()], options, rows, width), strict=False):
                        text = self._run.tokenizer.plain_text(tokens)
                        texts[i] = postprocess_generated_text(text, list(options.until), None)
                        self.cache_hook.add_partial("generate_until", requests[i].args, texts[i])
                    bar.update(len(own))
        return [texts[i] for i in range(len(requests))]

    def _continue(self, prompts: list[list[int]], options: _Options, rows: int, width: int) -> list[list[int]]:
        if not self._model.config.decodes_through_a_cache:
            return self._continue_by_recomputing(prompts, options)
        if not self._model.config.follows_the_length:  # That would generate from each row by itself.
            prompts = prompts + prompts[-1:] * (rows - len(prompts))
        tokens = np.array([[0] * (width - len(each)) + each for each in prompts], np.int32)
        is_real = np.arange(width) >= np.array([[width - len(each)] for each in prompts])
        stops = (*self._run.stop_tokens, *self._tokens_that_hold(options.until))
        choices: Any = {"temperature": options.temperature, "top_k": options.top_k, "key": self._next_key()}
        choices |= {"token_mask": is_real, "stop_tokens": stops, "keep_logits": False}
        sample = generate(self._model, self._run.variables, tokens, options.steps, **choices)
        return [self._up_to_a_stop(row, stops) for row in np.asarray(sample.tokens).tolist()]

    def _continue_by_recomputing(self, prompts: list[list[int]], options: _Options) -> list[list[int]]:
        """Absolute positions allow no padding in front, so each step scores every text again."""
        added: list[list[int]] = [[] for _ in prompts]
        going = list(range(len(prompts)))
        for _ in range(options.steps):
            logits = self._likelihoods.next_logits([(*prompts[i], *added[i]) for i in going])
            drawn = draw(np.stack(logits), self._next_key(), options.temperature, options.top_k)
            for i, token in zip(going, drawn.tolist(), strict=True):
                added[i].append(token)
            texts = {
                i: self._run.tokenizer.plain_text(added[i]) for i in going if added[i][-1] not in self._run.stop_tokens
            }
            if not (going := [i for i, text in texts.items() if not any(each in text for each in options.until)]):
                break
        return [self._up_to_a_stop(each, self._run.stop_tokens) for each in added]

    def _up_to_a_stop(self, tokens: list[int], stops: Sequence[int]) -> list[int]:
        """An EOS is no part of the text, but the token that holds a stop string may start with some."""
        end = next((i for i, token in enumerate(tokens) if token in stops), None)
        return tokens if end is None else tokens[: end + (tokens[end] not in self._run.stop_tokens)]

    def _tokens_that_hold(self, until: tuple[str, ...]) -> list[int]:
        """A row that draws one is done. A stop string of several tokens is only found afterwards."""
        return [i for i, text in enumerate(self._spellings if until else ()) if any(each in text for each in until)]

    @functools.cached_property
    def _spellings(self) -> list[str]:
        return [self._run.tokenizer.plain_text([i]) for i in range(self._run.tokenizer.vocab_size)]

    def _next_key(self) -> jax.Array:
        self._key, key = jax.random.split(self._key)
        return key

"""A run as a model of lm-evaluation-harness. It tokenizes, truncates and stops as the transformers backend does."""

import copy
import functools
import itertools
import queue
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import jinja2
import numpy as np

from relpos_jax import storage
from relpos_jax.arrays import ceil_div, round_length
from relpos_jax.distributed import own_devices
from relpos_jax.errors import RelposError, needs_extra
from relpos_jax.evaluation.batching import most_prompts
from relpos_jax.evaluation.harness.decoding import Decoding, Ending
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.model.generate import generate
from relpos_jax.model.reading import depends_on_the_length
from relpos_jax.pools import map_ahead
from relpos_jax.pretrained import companions
from relpos_jax.runs.loading import Run
from relpos_jax.runs.progress import progress_bar

with needs_extra("harness", "lm-evaluation-harness"):
    from lm_eval import utils
    from lm_eval.api.model import TemplateLM
    from transformers import PreTrainedTokenizerFast

_REQUESTS_AT_A_TIME = 512


class _Batch(NamedTuple):
    """Some prompts, by their requests' numbers, and the shape to which they are padded."""

    prompts: dict[int, list[int]]
    rows: int
    width: int
    decoding: Decoding
    ending: Ending


def as_a_folder(files: companions.Files) -> str:
    """Returns a folder in the cache that holds these files, since transformers takes a tokenizer only from one."""
    folder = storage.resolve(storage.writable_cache_folder("tokenizers") / storage.digest(files)[:20])
    for name, text in files.items():
        if not (folder / name).exists():
            storage.write(folder / name, text)
    return str(folder)


def no_token_error(context: str, continuation: str) -> RelposError:
    return RelposError(
        f"The harness cannot score {continuation!r} after {context[-40:]!r}, because it adds no token to that. "
        "End the task's context at the end of a word, and start its answers with a space."
    )


def _copy_on(device: jax.Device, replicated: jax.Array) -> jax.Array:
    return next(shard.data for shard in replicated.addressable_shards if shard.device == device)


class HarnessModel(TemplateLM):
    """Answers the harness's requests. `max_length` is the most tokens in a pass: a longer context loses its start."""

    def __init__(self, run: Run, max_length: int | None = None, check: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        model, config = run.model, run.model.config
        self._run, self._check, self._key, self._window = run, check, jax.random.key(0), None
        self.max_length = max_length or run.context_length
        if max_length is None and config.reads_any_length and (config.memory_length or config.widest_window):
            # It reads any length, as it was made to: through its window, or one of the length that it trained with.
            self._window = window = config.widest_window or run.context_length
            model, self.max_length = model.clone(config=config.with_widest_window(window)), sys.maxsize
        self._scorer = Scorer.on_devices(own_devices(), model, run.variables["params"], run.most_positions)
        self._base_files = run.base_files()

    def reading_whole_prompts(self) -> Self:
        """Returns a copy that cuts a prompt only where the model has no more positions."""
        whole = copy.copy(self)
        whole.max_length = self._run.most_positions or sys.maxsize
        return whole

    @functools.cached_property
    def tokenizer(self) -> Any:
        """Returns the tokenizer that transformers makes of the run's export. It decodes, and has the chat template."""
        self._run.tokenizer.plain_ids("", False)  # A model that has none says so here.
        files = companions.of_a_run(self._run.tokenizer, self._base_files, self._run.context_length)
        return PreTrainedTokenizerFast.from_pretrained(as_a_folder(files))

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    @property
    def eot_token_id(self) -> int:
        return next(
            each for each in (self.tokenizer.eos_token_id, self._run.ends.end, self._run.ends.start) if each is not None
        )

    @property
    def prefix_token_id(self) -> int:
        if self._run.ends.starts_prompts:
            return self._run.ends.start
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        """Encodes a prompt as the model was trained to read it."""
        if add_special_tokens is False or not (string or self._run.ends.starts_prompts):
            return self._run.tokenizer.plain_ids(string, False)
        return self._run.tokenizer.prompt_ids(string)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise RelposError("This model has no chat template, so the harness cannot apply one.")
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        apply = functools.partial(self.tokenizer.apply_chat_template, tokenize=False, **ending)
        try:
            return apply(chat_history)
        except jinja2.TemplateError:  # Some templates refuse a system message, and the transformers backend drops it.
            return apply([each for each in chat_history if each["role"] != "system"])

    def _loglikelihood_tokens(self, requests: list[Any], **options: object) -> list[tuple[float, bool]]:
        for texts, _, continuation in requests:
            if not continuation:
                raise no_token_error(*texts)
        found = self._score([(context, continuation) for _, context, continuation in requests])
        for (texts, *_), result in zip(requests, found, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return found

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[tuple[list[int], list[int]]]:
            # The transformers backend scores the BOS that a pretrained tokenizer adds, after the prefix. So that the
            # figures compare, we do too, for that model and all that are tuned from it.
            ids = self._run.tokenizer.plain_ids(text, False)
            if self._base_files and ids[:1] != [self.prefix_token_id]:
                ids = self._run.tokenizer.plain_ids(text, True)
            rolling = utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            return list(map(utils.make_disjoint_window, rolling))

        by_text = [windows(*each.args) for each in requests]
        found = iter(self._score([window for own in by_text for window in own]))
        totals = [sum(total for total, _ in itertools.islice(found, len(own))) for own in by_text]
        for each, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", each.args, total)
        return totals

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        requests = []
        for context, continuation in pairs:
            if len(continuation) > self.max_length:
                raise RelposError(
                    f"A continuation has {len(continuation):,} tokens, and max_length is {self.max_length:,}."
                )
            room = self.max_length + 1 - len(continuation)
            requests.append((context[-room:] or [self.prefix_token_id], continuation))
        found: list[tuple[float, bool]] = []
        with progress_bar("Scoring requests", len(requests), leave=False) as bar:
            for first in range(0, len(requests), _REQUESTS_AT_A_TIME):
                self._check()
                losses = self._scorer.score_answers(requests[first : first + _REQUESTS_AT_A_TIME])
                found += [(-float(nats.sum(dtype=np.float64)), bool(correct.all())) for nats, correct in losses]
                bar.update(len(losses))
        return found

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        of_the_model = companions.read(self._base_files, "generation_config.json")
        eos = None if self.tokenizer.eos_token_id is None else self.tokenizer.decode(self.tokenizer.eos_token_id)
        groups: dict[Decoding, dict[int, list[int]]] = {}
        for i, (context, asked) in enumerate(each.args for each in requests):
            decoding = Decoding.of(asked, of_the_model, eos)
            if (room := self.max_length - decoding.steps) < 1:
                raise RelposError(
                    f"The task generates {decoding.steps} tokens, and max_length is only {self.max_length}."
                )
            groups.setdefault(decoding, {})[i] = self.tok_encode(context)[-room:] or [self.prefix_token_id]

        devices, texts = self._scorer.mesh.local_devices, {}
        self._key, key = jax.random.split(self._key)
        idle: queue.SimpleQueue[jax.Device] = queue.SimpleQueue()
        for device in devices:
            idle.put(device)

        def on_an_idle_device(batch: _Batch) -> list[str]:
            device = idle.get()
            try:
                return self._continue(batch, key, device)
            finally:
                idle.put(device)

        # Each device takes whole batches, so none waits for another's longest text.
        batches = [batch for decoding, prompts in groups.items() for batch in self._batches(decoding, prompts)]
        results = map_ahead(ThreadPoolExecutor(len(devices)), on_an_idle_device, batches, ahead=len(batches))
        with progress_bar("Generating", len(requests), leave=False) as bar:
            for batch, own in zip(batches, results, strict=True):
                for i, text in zip(batch.prompts, own, strict=True):
                    texts[i] = text
                    self.cache_hook.add_partial("generate_until", requests[i].args, text)
                bar.update(len(own))
        return [texts[i] for i in range(len(requests))]

    def _batches(self, decoding: Decoding, prompts: dict[int, list[int]]) -> Iterator[_Batch]:
        """Puts prompts of like lengths together, the longest first, in few shapes."""
        devices, waiting = self._scorer.mesh.local_devices, sorted(prompts, key=lambda i: -len(prompts[i]))
        ending = Ending(self.tokenizer, self._run.stop_tokens, decoding.until)
        while waiting:
            width = min(round_length(len(prompts[waiting[0]])), self.max_length - decoding.steps)
            fitting = most_prompts(devices[0], self._run.model.config, width + decoding.steps)
            rows = ceil_div(len(prompts), ceil_div(len(prompts), fitting * len(devices)) * len(devices))
            yield _Batch({i: prompts[i] for i in waiting[:rows]}, rows, width, decoding, ending)
            del waiting[:rows]

    def _continue(self, batch: _Batch, key: jax.Array, device: jax.Device) -> list[str]:
        """A request draws by its own number, so its text does not depend on the batches or the devices."""
        _, rows, width, decoding, ending = batch
        model, numbers = self._run.model, [*batch.prompts]
        if not depends_on_the_length(model, self._window, width + decoding.steps - 1):  # Each row would go by itself.
            numbers += numbers[-1:] * (rows - len(numbers))
        prompts = [batch.prompts[i] for i in numbers]
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.array(numbers))
        tokens = np.array([[0] * (width - len(each)) + each for each in prompts], np.int32)
        is_real = np.arange(width) >= np.array([[width - len(each)] for each in prompts])

        def has_ended(new_tokens: np.ndarray) -> bool:
            self._check()
            return ending.has_come(new_tokens)

        choices: Any = {name: value for name, value in vars(decoding.sampling).items() if value is not None}
        choices |= {"key": jax.device_put(keys, device), "window": self._window, "most_positions": self.max_length}
        choices |= {"token_mask": is_real, "stop_when": has_ended, "keep_logits": False}
        params = jax.tree.map(lambda x: _copy_on(device, x), self._scorer.params)
        drawn = generate(model, {"params": params}, tokens, decoding.steps, **choices).tokens
        return [ending.text(each) for each in np.asarray(drawn)[: len(batch.prompts)]]

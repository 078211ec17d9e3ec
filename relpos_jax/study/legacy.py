"""Goes on with a study that an earlier release began: on its splits, with its defaults, and by its records."""

import contextlib
import dataclasses
from collections.abc import Callable

from etils import epath

from relpos_jax import distributed, legacy, tables
from relpos_jax.config.layering import Defaults, Settings
from relpos_jax.config.schema import EvalConfig, RunConfig
from relpos_jax.data.config import RULES, DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.dataset import Dataset, fault_of, open_dataset
from relpos_jax.data.tasks import Task
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.measuring import Measurer
from relpos_jax.evaluation.results import Key
from relpos_jax.evaluation.run import make_evaluator
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.subjects import is_only_measured
from relpos_jax.study.corpora import Corpora
from relpos_jax.study.variants import Study
from relpos_jax.training.replay import agree, repeats


def corpora_for(root: epath.Path | None, run_names: Callable[[Corpora], set[str]]) -> Corpora:
    """Returns today's corpora, unless the study needs a stored run that earlier data rules prepared.

    Args:
        run_names: Plans the study on some corpora, and names its runs.
    """
    paths = sorted((root / "runs").iterdir()) if root and (root / "runs").exists() else []
    stored = {path.name: RunFolder(path) for path in paths if path.is_dir() and (path / "config.json").exists()}
    earlier = {(each.rules(), each.fingerprint()): each for each in stored.values() if each.rules() < RULES}
    if not earlier:
        return Corpora()
    then, now = _AsBegun(earlier), Corpora()
    needed = run_names(then) & stored.keys()
    with contextlib.suppress(RelposError):  # Today's rules may refuse a source that earlier ones read.
        if then.keeps_any and needed <= run_names(now):
            return now
    return then


class _AsBegun(Corpora):
    """Opens a corpus by an earlier release's rules, if the study's runs used them and they were not wrong."""

    def __init__(self, runs: dict[tuple[int, str], RunFolder]) -> None:
        """`runs` has one run for each corpus, by the version of the rules and the corpus's fingerprint."""
        super().__init__()
        self._runs, self.keeps_any = runs, False

    def config(self, study: Study, name: str) -> RunConfig:
        config = study.config(name)
        if is_only_measured(config) or not (isinstance(data := self.open(config.data), Corpus) and data.rules < 3):
            return config
        return study.config(name, Defaults(legacy.FIRST_DEFAULTS, without=("per_document",)))

    def check(self, config: RunConfig, dataset: Dataset) -> None:
        """Idle settings were allowed. A single run may go on with answers cut off from their prompts, but no study."""
        if dataset.rules == RULES:
            super().check(config, dataset)
        elif isinstance(dataset, Task) and not is_only_measured(config):
            cut = config.train.segment_length, config.train.segments_per_step
            dataclasses.replace(dataset, rules=RULES).check_segments(config.model, *cut)

    def _open(self, config: DataConfig) -> Dataset:
        for key, folder in sorted(self._runs.items()):
            # A fingerprint covers the tokenizer's file, and a run has that as the library then wrote it.
            then = legacy.open_as_begun(config, None if config.bpe_size else folder.tokenizer(config.tokenizer), *key)
            if then and (fault := fault_of(then)):
                self.warnings.append(f"Earlier results on {then.name} were wrong, and are replaced: {fault}.")
            elif then and legacy.has_same_tokens_today(then, config):
                self.warnings.append(f"{then.name} is read as when this study began. A new study may differ in that.")
                self.keeps_any = True
                return then
        return open_dataset(config)

    def _open_apart(self, config: RunConfig, own: Dataset | None) -> Dataset:
        return legacy.for_weights_of(own.rules if own else RULES, super()._open_apart(config, own))


def repeats_what_it_stored(folder: RunFolder, config: RunConfig, dataset: Dataset, record: Settings) -> bool:
    """Whether today's code repeats the first steps of a run that has no record of its program, and one of its scores.

    The score stands in for the steps past the last checkpoint. It is one that the run's saved settings gave.
    """
    if not repeats(folder, config, dataset, record, is_last_step_known=True):
        return False
    saved, wanted = folder.read_config().eval, {"corpus": dataset.fingerprint[:12], "step": folder.newest_step()}
    tokens = saved.max_tokens or legacy.FIRST_MAX_TOKENS
    unchanged: dict[str, Settings] = {
        "": {},
        f"eval.max_tokens={tokens}": {"max_tokens": tokens},
        f"eval.problems={saved.problems}": {"problems": saved.problems},
    }
    rows = distributed.on_leader(lambda: tables.read(folder.results, Key._fields))
    for row in () if config.model.follows_the_length else reversed(rows):
        is_plain = wanted.items() <= row.items() and row["changes"] in unchanged
        is_as_today = row["protocol"] == "chunked" or row.get("protocol_version") == 3
        if is_plain and is_as_today and row["metric"] in ("bits_per_byte", "token_accuracy") and row["value"]:
            then = config.replaced(eval=vars(EvalConfig(split=row["split"], **unchanged[row["changes"]])))
            found = Measurer(folder, then).results(make_evaluator(then, dataset), row["protocol"], row["length"])
            (now,) = found.where({"metric": row["metric"]}).rows
            is_of_other_text = now["tokens"] != row["tokens"]  # Then it shows nothing.
            return is_of_other_text or agree(config, [now["value"]], [row["value"]])
    return True

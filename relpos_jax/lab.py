"""These functions train, evaluate, run a study, and load, score or export a run. The commands call them.

`settings` is a mapping, nested or with dotted keys, or the path of a TOML file. Nothing here exits, or
changes how the caller's logging or JAX is set up.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np

from relpos_jax import options, runtime, storage
from relpos_jax.config import parse
from relpos_jax.config.layering import Settings
from relpos_jax.config.parse import SettingsOrPath
from relpos_jax.config.schema import Checkpoint
from relpos_jax.distributed import own_devices
from relpos_jax.errors import RelposError
from relpos_jax.evaluation import run as evaluation
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.pretrained import export as exporting
from relpos_jax.runs import code, loading
from relpos_jax.runs.folder import RunFolder
from relpos_jax.runs.loading import Run
from relpos_jax.runs.subjects import config_to_measure
from relpos_jax.tables import Row
from relpos_jax.training import run as training

if TYPE_CHECKING:
    from relpos_jax.study.analysis import Outcome

log = logging.getLogger(__name__)

Workdir = str | os.PathLike[str]


def train(workdir: Workdir, settings: SettingsOrPath = None) -> Run:
    """Trains one model in `workdir` until `train.steps`, and returns it as `load_run` does.

    Calling it again resumes or extends the run, which supplies whatever a mapping leaves out.
    An interrupt saves a checkpoint, and then raises KeyboardInterrupt.
    """
    folder = train_folder(workdir, settings, inherit=not parse.is_file(settings))
    with _job():
        return _load(folder, "newest")


def evaluate(workdir: Workdir, settings: SettingsOrPath = None) -> list[Row]:
    """Scores a run's checkpoint, with `settings` laid over its own. Returns the new rows of its results.csv.

    In a new folder, `init_from` names a model to score as it is.
    """
    with _in_folder(workdir) as folder:
        return evaluation.evaluate(folder, _for_one_run(settings, is_a_file=parse.is_file(settings)))


def run_study(workdir: Workdir, settings: SettingsOrPath = None, *, shard: str = "0/1") -> list[Row]:
    """Trains and measures what a study still lacks, writes its report, and returns the rows of its results.csv.

    An interrupt saves every run in training, and then raises KeyboardInterrupt.

    Args:
        shard: "I/N" does only part I of N, and returns no rows.
    """
    outcomes = study_outcomes(workdir, settings, shard)
    from relpos_jax.study.report import result_rows

    return result_rows(outcomes)


def load_run(workdir: Workdir, *, checkpoint: Checkpoint = "newest") -> Run:
    """Loads a run's newest whole checkpoint: its `model` and `variables`, with `encode` and `decode` for its text.

    Args:
        checkpoint: "best" is the one with the lowest validation loss, of a run that kept it.
    """
    with _in_folder(workdir) as folder:
        return _load(folder, options.convert(checkpoint, Checkpoint, "checkpoint"))


def _load(folder: RunFolder, checkpoint: Checkpoint) -> Run:
    config = folder.read_config().replaced(eval={"checkpoint": checkpoint, "model": {}})
    folder.warn_of_other_code(config)
    return loading.load(config, folder)


def load_pretrained(name: Workdir, *, dtype: Literal["float32", "bfloat16"] = "float32") -> Run:
    """Loads a Hugging Face model as `load_run` loads one of ours. It needs the extra "pretrained", and no PyTorch.

    Args:
        name: A folder, or a name on the hub such as "EleutherAI/pythia-70m", which may end in "@revision".
        dtype: The type of its activations and its matrices. "bfloat16" halves the memory.
    """
    with _job():
        return loading.load_base_model(options.convert(name, str, "name"), dtype)


def token_losses(run: Run, text: str) -> np.ndarray:
    """Returns the loss in nats of each token after the start token. It takes one pass, in linear memory."""
    tokens = tuple(_a_run(run).encode(options.convert(text, str, "text")).tolist())
    if len(tokens) == 1:
        return np.zeros(0, np.float32)
    with _job():
        scorer = Scorer.on_devices(own_devices()[:1], run.model, run.variables["params"], run.most_positions)
        return np.asarray(scorer.score_answers([(tokens[:1], tokens[1:])])[0].nats)


def lm_eval_model(run: Run, *, max_length: int | None = None) -> Any:
    """Wraps the run as an `lm_eval.api.model.LM`. It needs the extra "harness", and no PyTorch.

    Args:
        max_length: The most tokens in a pass. The default is `run.context_length`, or no limit for a model that
            has a window or memory.
    """
    from relpos_jax.evaluation.harness.model import HarnessModel

    return HarnessModel(_a_run(run), options.convert(max_length, options.Count | None, "max_length"))


def export(run: Run | Workdir, folder: Workdir) -> None:
    """Writes a run, or a run folder's newest checkpoint, as a new folder that transformers' `from_pretrained` opens."""
    run = load_run(run) if isinstance(run, str | os.PathLike) else _a_run(run)
    if not storage.is_local(folder):
        raise RelposError(f"Export to a folder on this machine, and then copy that to {folder}.")
    with _job():
        params, path = run.variables["params"], Path(storage.resolve(folder))
        exporting.export(run.model.config, params, run.context_length, run.tokenizer, run.base_files(), path)


def _a_run(run: Run) -> Run:
    if not isinstance(run, Run):
        raise RelposError(f"run must be what rp.load_run, rp.train or rp.load_pretrained returns, not {run!r:.60}.")
    return run


def load_untrained(settings: SettingsOrPath) -> Run:
    """Loads the model that `init_from` names, with the other settings laid over it."""
    with _job():
        return loading.load(config_to_measure(_for_one_run(settings, is_a_file=False)), None)


def _for_one_run(settings: SettingsOrPath, *, is_a_file: bool) -> Settings:
    """Reads the settings of a single run. Only a file may also hold those of a study."""
    given = parse.read(settings)
    study = options.convert(given.get("study", {}), dict, "study")
    if idle := [key for key in study if key != "scheme_options" and study[key]]:
        if not is_a_file:
            raise RelposError(f"study.{idle[0]} has no effect on a single run. It is for `relpos study`.")
        log.warning("This is a single run, so study.%s is not used.", ", study.".join(idle))
    return given


def train_folder(workdir: Workdir, settings: SettingsOrPath, *, inherit: bool) -> RunFolder:
    """Does what `train` does, but does not load the result onto one device, where a sharded model may not fit."""
    with _in_folder(workdir) as folder:
        training.train(folder, _for_one_run(settings, is_a_file=not inherit), inherit=inherit)
    return folder


def study_outcomes(workdir: Workdir, settings: SettingsOrPath, shard: str) -> list["Outcome"]:
    """Does what `run_study` does, and returns all that was found out about each variant."""
    with _in_folder(workdir) as folder:
        from relpos_jax.study import runner  # Only a study needs the libraries that draw its report.

        return runner.run_study(folder, parse.read(settings), shard)


@contextlib.contextmanager
def _in_folder(workdir: Workdir) -> Iterator[RunFolder]:
    """Starts a job on a folder, with the user's code as it is now."""
    with _job():
        code.look_again()
        yield RunFolder(workdir)


@contextlib.contextmanager
def _job() -> Iterator[None]:
    """Turns a lack of room or of access into a RelposError."""
    try:
        with runtime.leaving_logging_alone(), storage.as_os_errors():
            yield
    except OSError as error:
        raise RelposError(str(error)) from error
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not runtime.is_out_of_memory(error):
            raise
        raise RelposError(f"Out of memory. Try a smaller batch, length or model. {error}") from error

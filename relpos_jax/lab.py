"""The lab from Python: train, evaluate, run a study, and load, score or export a run. The commands call these.

`settings` is a mapping, nested or with dotted keys, or the path of a TOML file. Nothing here exits, or
changes how the caller's logging or JAX is set up. Imports wait for a call, because Orbax takes seconds.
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
from relpos_jax.errors import RelposError

if TYPE_CHECKING:
    from relpos_jax.config.layering import Settings
    from relpos_jax.config.parse import Source
    from relpos_jax.runs.folder import RunFolder
    from relpos_jax.runs.loading import Run
    from relpos_jax.study.analysis import Outcome
    from relpos_jax.tables import Row

log = logging.getLogger(__name__)

Workdir = str | os.PathLike[str]


def train(workdir: Workdir, settings: "Source" = None) -> "Run":
    """Trains one model in `workdir` until `train.steps`, and returns it as `load_run` does.

    Calling it again resumes or extends the run, which supplies whatever a mapping leaves out.
    An interrupt saves a checkpoint, and then raises KeyboardInterrupt.
    """
    with _in_folder(workdir) as folder:
        from relpos_jax.config.parse import is_file
        from relpos_jax.runs import loading
        from relpos_jax.training import run

        run.train(folder, _for_one_run(settings, is_a_file=is_file(settings)), inherit=not is_file(settings))
        return loading.load(folder, "newest")


def evaluate(workdir: Workdir, settings: "Source" = None) -> list["Row"]:
    """Scores a run's checkpoint, with `settings` laid over its own. Returns the new rows of its results.csv.

    In a new folder, `init_from` names a model to score as it is.
    """
    with _in_folder(workdir) as folder:
        from relpos_jax.config.parse import is_file
        from relpos_jax.evaluation import run

        return run.evaluate(folder, _for_one_run(settings, is_a_file=is_file(settings)))


def run_study(workdir: Workdir, settings: "Source" = None, *, shard: str = "0/1") -> list["Row"]:
    """Trains and measures what a study still lacks, writes its report, and returns the rows of its results.csv.

    An interrupt saves every run in training, and then raises KeyboardInterrupt.

    Args:
        shard: "I/N" does only part I of N, and returns no rows.
    """
    outcomes = study_outcomes(workdir, settings, shard)
    from relpos_jax.study.report import result_rows

    return result_rows(outcomes)


def load_run(workdir: Workdir, *, checkpoint: Literal["newest", "best"] = "newest") -> "Run":
    """Loads a run's newest whole checkpoint: its `model` and `variables`, with `encode` and `decode` for its text.

    Args:
        checkpoint: "best" is the one with the lowest validation loss, of a run that kept it.
    """
    with _in_folder(workdir) as folder:
        from relpos_jax.config.schema import Checkpoint
        from relpos_jax.runs import loading

        return loading.load(folder, options.convert(checkpoint, Checkpoint, "checkpoint"))


def load_pretrained(name: Workdir, *, dtype: Literal["float32", "bfloat16"] = "float32") -> "Run":
    """Loads a Hugging Face model as `load_run` loads one of ours. It needs the extra "pretrained", and no PyTorch.

    Args:
        name: A folder, or a name on the hub such as "EleutherAI/pythia-70m", which may end in "@revision".
        dtype: The type of its activations and its matrices. "bfloat16" halves the memory.
    """
    with _job():
        from relpos_jax.runs import loading

        return loading.load_base_model(options.convert(name, str, "name"), dtype)


def token_losses(run: "Run", text: str) -> np.ndarray:
    """Returns the loss in nats of each token after the start token. It takes one pass, in linear memory."""
    from relpos_jax.evaluation.scorer import Scorer

    tokens = tuple(_a_run(run).encode(options.convert(text, str, "text")).tolist())
    if len(tokens) == 1:
        return np.zeros(0, np.float32)
    with _job():
        scorer = Scorer.on_one_device(run.model, run.variables["params"], run.most_positions)
        return np.asarray(scorer.score_answers([(tokens[:1], tokens[1:])])[0].nats)


def lm_eval_model(run: "Run", *, max_length: int | None = None) -> Any:
    """Wraps the run as an `lm_eval.api.model.LM`. It needs the extra "harness", and no PyTorch.

    Args:
        max_length: The most tokens in a pass. The default is `run.context_length`, or no limit for a model that
            has a window or memory.
    """
    from relpos_jax.evaluation.harness.model import HarnessModel

    return HarnessModel(_a_run(run), options.convert(max_length, options.Count | None, "max_length"))


def export(run: "Run | Workdir", folder: Workdir) -> None:
    """Writes a run, or a run folder's newest checkpoint, as a new folder that transformers' `from_pretrained` opens."""
    from relpos_jax.pretrained import export

    run = load_run(run) if isinstance(run, str | os.PathLike) else _a_run(run)
    if not storage.is_local(folder):
        raise RelposError(f"Export to a folder on this machine, and then copy that to {folder}.")
    with _job():
        params, path = run.variables["params"], Path(storage.resolve(folder))
        export.export(run.model.config, params, run.context_length, run.tokenizer, run.base_files(), path)


def _a_run(run: "Run") -> "Run":
    from relpos_jax.runs.loading import Run

    if not isinstance(run, Run):
        raise RelposError(f"run must be what rp.load_run, rp.train or rp.load_pretrained returns, not {run!r:.60}.")
    return run


def load_untrained(settings: "Source") -> "Run":
    """Loads the model that `init_from` names, with the other settings laid over it."""
    with _job():
        from relpos_jax.config.layering import merge
        from relpos_jax.config.resolve import resolve
        from relpos_jax.runs import loading
        from relpos_jax.runs.base_models import open_base_model

        given = _for_one_run(settings, is_a_file=False)
        return loading.load_untrained(resolve(merge(given, {"train": {"steps": 0}}), open_base_model))


def _for_one_run(settings: "Source", *, is_a_file: bool) -> "Settings":
    """Reads the settings of a single run. Only a file may also hold those of a study."""
    from relpos_jax.config import parse

    given = parse.read(settings)
    study = options.convert(given.get("study", {}), dict, "study")
    if idle := [key for key in study if key != "scheme_options" and study[key]]:
        if not is_a_file:
            raise RelposError(f"study.{idle[0]} has no effect on a single run. It is for `relpos study`.")
        log.warning("This is a single run, so study.%s is not used.", ", study.".join(idle))
    return given


def train_folder(workdir: Workdir, settings: "Source", *, inherit: bool) -> None:
    """Does what `train` does, but does not load the result onto one device, where a sharded model may not fit."""
    with _in_folder(workdir) as folder:
        from relpos_jax.training import run

        run.train(folder, _for_one_run(settings, is_a_file=not inherit), inherit=inherit)


def study_outcomes(workdir: Workdir, settings: "Source", shard: str) -> list["Outcome"]:
    """Does what `run_study` does, and returns all that was found out about each variant."""
    with _in_folder(workdir) as folder:
        from relpos_jax.config import parse
        from relpos_jax.study import runner

        return runner.run_study(folder, parse.read(settings), shard)


@contextlib.contextmanager
def _in_folder(workdir: Workdir) -> Iterator["RunFolder"]:
    """Starts a job on a folder, with the user's code as it is now."""
    with _job():
        from relpos_jax.runs import code
        from relpos_jax.runs.folder import RunFolder

        code.look_again()
        yield RunFolder(workdir)


@contextlib.contextmanager
def _job() -> Iterator[None]:
    """Turns a lack of room or of access into a RelposError, and keeps Orbax from setting up the caller's logging.

    Orbax logs through absl, which calls `logging.basicConfig` if the root logger has no handler. The caller's own
    later call would then do nothing. So the root borrows the handler that Python falls back on anyway.
    """
    root, fallback = logging.getLogger(), logging.lastResort or logging.NullHandler()
    with contextlib.ExitStack() as stack:
        if not root.handlers:
            root.addHandler(fallback)
            stack.callback(root.removeHandler, fallback)
        try:
            with storage.as_os_errors():
                yield
        except OSError as error:
            raise RelposError(str(error)) from error
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if not runtime.is_out_of_memory(error):
                raise
            raise RelposError(f"Out of memory. Try a smaller batch, length or model. {error}") from error

"""Each command calls the library. Imports wait until a command needs them."""

import contextlib
import json
import re
import textwrap
from argparse import Namespace
from typing import TYPE_CHECKING, Annotated

import jax

import relpos_jax as rp
from relpos_jax import distributed, options, runtime, storage
from relpos_jax.attention.cpu import build
from relpos_jax.config import parse
from relpos_jax.config.layering import Settings, flatten, merge
from relpos_jax.config.schema import Checkpoint
from relpos_jax.distributed import holding_sigterm
from relpos_jax.errors import RelposError, printable
from relpos_jax.model.generate import MOST_STEPS

if TYPE_CHECKING:
    from relpos_jax.runs.loading import Run


def _start(arguments: Namespace) -> Settings:
    """Sets JAX up and reads the settings, in that order, because a user's module may touch a device."""
    cluster = (arguments.coordinator, arguments.num_processes, arguments.process_id)
    if not arguments.detect_cluster:
        distributed.check_flags(*cluster)
    is_distributed = arguments.detect_cluster or arguments.coordinator is not None

    with holding_sigterm() if is_distributed else contextlib.nullcontext():
        runtime.configure(
            use_every_core=arguments.run not in (generate, export),
            side_by_side=arguments.run is study,
            shared_folder=arguments.workdir if is_distributed else None,
        )
        distributed.join(*cluster, arguments.detect_cluster)
    return parse.read(arguments.config, arguments.set)


def study(arguments: Namespace) -> None:
    """Train and evaluate several variants, and write a report."""
    settings = _start(arguments)
    if not runtime.may_have_an_accelerator():
        build.start_in_the_background()  # While the study is imported and planned.
    from relpos_jax import lab
    from relpos_jax.study import findings, summary, text_tables

    outcomes = lab.study_outcomes(arguments.workdir, settings, arguments.shard)
    if outcomes and distributed.is_leader():
        found = findings.Findings(outcomes)
        print(text_tables.as_text([*found.score_tables, *found.finding_tables]))
        for paragraph in (" ".join(summary.summary(outcomes, found)), *summary.limits(outcomes)):
            print(f"\n{textwrap.fill(paragraph, 100)}")


def train(arguments: Namespace) -> None:
    """Train one model. Run it again to resume."""
    settings = _start(arguments)
    from relpos_jax import lab

    lab.train_folder(arguments.workdir, settings, inherit=arguments.config is None)


def evaluate(arguments: Namespace) -> None:
    """Score a trained model at several lengths."""
    from relpos_jax.study import analysis, text_tables

    settings = _start(arguments)
    workdir = arguments.workdir or "runs/" + re.sub(r"[^\w.@-]+", "_", _model_to_start_from(settings)).strip("._")
    rows = rp.evaluate(workdir, settings)
    names = {row["corpus"]: row["changes"] for row in rows}  # For a mixture's sources.
    if distributed.is_leader():
        print(text_tables.as_text([table.as_text_table() for table in analysis.make_tables(rows, names)]))
        print(f"Wrote results.csv in {printable(workdir)}")


def _model_to_start_from(settings: Settings) -> str:
    if "init_from" not in settings:
        raise RelposError("Give a run's folder as --workdir, or a pretrained model as --set init_from=MODEL.")
    return str(settings["init_from"])


def generate(arguments: Namespace) -> None:
    """Continue a prompt with a trained model."""
    settings = _start(arguments)
    steps = options.convert(arguments.tokens, Annotated[options.Count, options.at_most(MOST_STEPS)], "--tokens")
    key = jax.random.key(options.convert(arguments.seed, options.Seed, "--seed"))
    run = _load(arguments.workdir, settings)
    choices = {name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p", "window")}
    print(printable(arguments.prompt) + run.generate(arguments.prompt, steps, key=key, **choices))


def _load(workdir: str | None, settings: Settings, checkpoint: Checkpoint | None = None) -> "Run":
    if workdir is None or ("init_from" in settings and not (storage.resolve(workdir) / "checkpoints").exists()):
        from relpos_jax import lab

        _model_to_start_from(settings)
        return lab.load_untrained(merge(settings, {"eval": {"checkpoint": checkpoint}}) if checkpoint else settings)
    if settings:
        raise RelposError(
            f"For a run, this command takes --set only for imports, not for {', '.join(flatten(settings))}."
        )
    return rp.load_run(workdir, checkpoint=checkpoint or "newest")


def export(arguments: Namespace) -> None:
    """Write a trained model as a folder that transformers opens."""
    rp.export(_load(arguments.workdir, _start(arguments), arguments.checkpoint), arguments.output)
    print(f"Wrote {printable(arguments.output)}")


def tokenize(arguments: Namespace) -> None:
    """Tokenize a corpus once, into shards that any host can read as they are."""
    from relpos_jax.data.config import DataConfig
    from relpos_jax.data.shards.write import write_shards

    data = options.convert(parse.read(arguments.config, arguments.set).get("data", {}), DataConfig, "data")
    size = options.convert(arguments.shard_tokens, Annotated[options.Count, options.at_most(2**30)], "--shard-tokens")
    with storage.as_os_errors():
        tokens = write_shards(data, storage.resolve(arguments.output), size)
    print(", ".join(f"{split} {count:,}" for split, count in tokens.items()), "tokens, separators included.")


def bench(arguments: Namespace) -> None:
    """Check and time the attention backends on this machine's device."""
    from relpos_jax.bench import run

    output = storage.resolve(arguments.output)
    for report in run.bench(_start(arguments)):  # What was measured is kept, even if a later kernel crashes.
        storage.write(output, json.dumps(report, indent=2) + "\n")
    print(f"Wrote {output}")
    if any(row.get("passed") is False and row["backend"] in run.own_backends() for row in report["results"]):
        raise SystemExit("relpos: a backend gave wrong results on this device. Do not use it, and please report this.")


COMMANDS = {"study": study, "train": train, "eval": evaluate, "generate": generate}
COMMANDS |= {"export": export, "tokenize": tokenize, "bench": bench}

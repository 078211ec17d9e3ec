"""Our attention on one CPU device, and our model through the command line."""

import contextlib
import ctypes
import functools
import math
import platform
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from profiles import seconds_by_kind
from worker import PYTHIA, SMOL, seconds, serve

import relpos_jax as rp
from relpos_jax import runtime
from relpos_jax.bench.attention import make_inputs, with_gradients
from relpos_jax.cli.main import main
from relpos_jax.data.split import Split
from relpos_jax.distributed import MeshConfig, make_mesh
from relpos_jax.evaluation import protocols
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.model.state import empty_cache
from relpos_jax.runs.metrics_log import read_metrics
from relpos_jax.sharding import replicated

SCRATCH = tempfile.TemporaryDirectory()
MODEL = ["model.num_layers=4", "model.d_model=256", "model.memory_length=256", "train.batch_size=8"]
MODEL += ["train.segment_length=256", "train.learning_rate=1e-3"]


def version() -> str:
    return f"jax {jax.__version__}"


def use_every_core() -> None:
    """As the command line does. It must come before any use of a device."""
    runtime.configure(use_every_core=True)
    assert jax.device_count() > 1 or runtime.usable_cores() == 1


def matmul_gflops() -> float:
    x = jax.numpy.ones((2048, 2048))
    return 2 * 2048**3 / seconds(lambda: (x @ x).block_until_ready()) / 1e9


def bytes_a_second(size: int) -> float:
    """How fast all the cores can read `size` bytes over and over, in NumPy's product of a matrix and a vector."""
    matrix = np.ones((size // 4096, 1024), np.float32)
    return matrix.nbytes / seconds(lambda: matrix @ matrix[0], 1.0)


@functools.cache
def _attention(kind: str, dtype: str, backend: str = "auto", queries: int = 2048, keys: int = 2048) -> tuple[Any, Any]:
    inputs = make_inputs(kind, (1, queries, 8, 64), keys, dtype)
    scheme = rp.ReRoPE(max_distance=256) if kind == "rerope" else rp.make_scheme(kind)
    layer = rp.RelativeAttention(scheme, backend=backend)
    return jax.jit(with_gradients(layer)).lower(*inputs).compile(), inputs


def attention(*case: Any) -> float:
    compiled, inputs = _attention(*case)
    return 1 / seconds(lambda: jax.block_until_ready(compiled(*inputs)))


def attention_mib(*case: Any) -> float:
    """How far one call raises the memory in use, less its results. XLA's own count leaves out the kernel's."""
    if platform.libc_ver()[0] != "glibc":
        return math.nan

    def in_use(key: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(key)[1].split()[0])

    compiled, inputs = _attention(*case)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, results = in_use("VmRSS:"), jax.block_until_ready(compiled(*inputs))
    return (in_use("VmHWM:") - before - sum(x.nbytes for x in jax.tree.leaves(results))) / 2**20


def _relpos(command: str, workdir: Path, settings: list[str]) -> None:
    try:
        main([command, f"--workdir={workdir}", *(f"--set={each}" for each in settings)])
    except SystemExit as stop:
        if stop.code:
            raise


def _train_with(settings: list[str]) -> Path:
    workdir = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    if not (source := Path(SCRATCH.name, "text.txt")).exists():  # One document, so that no tile can be skipped.
        source.write_bytes(np.random.default_rng(0).integers(32, 127, 1_400_000, np.uint8).tobytes())
    _relpos("train", workdir, [f"data.source={source}", "train.log_every=1", "train.validate_every=0", *settings])
    return workdir


def _train(kind: str, dtype: str, steps: int) -> Path:
    return _train_with([*MODEL, f"model.scheme={kind}", f"model.dtype={dtype}", f"train.steps={steps}"])


_trained = functools.cache(_train)


def _logged_speed(workdir: Path) -> float:
    """As `relpos train` logs it, less the first step, which compiles, and the last, which overlaps nothing."""
    rows = read_metrics(workdir / "metrics.jsonl")
    shutil.rmtree(workdir)
    return statistics.harmonic_mean(row["tokens_per_second"] for row in rows[2:-1])


def train(kind: str, dtype: str) -> float:
    return _logged_speed(_train(kind, dtype, 24))


def tune(rows: int, length: int) -> float:
    sizes = [f"train.batch_size={rows}", f"train.segment_length={length}"]
    return _logged_speed(_train_with([f"init_from={PYTHIA}", *sizes, "train.steps=9"]))


def stream(kind: str, dtype: str, segment_length: int | str = 64) -> float:
    """The whole of `relpos eval`, with reading the checkpoint, over enough text for 8 rows at segment 64."""
    workdir, tokens, start = _trained(kind, dtype, 1), 1 << 18, time.perf_counter()
    settings = ["protocols=[memory]", "lengths=[1024]", f"segment_length={segment_length}", "batch_size=8"]
    _relpos("eval", workdir, [f"eval.{each}" for each in (*settings, "split=train", f"max_tokens={tokens}")])
    return tokens / (time.perf_counter() - start)


@functools.cache
def _xl() -> Any:
    return rp.load_run(_trained("xl", "float32", 1))


def xl_evaluation(protocol: str, length: int) -> float:
    """Tokens a second, each with `length` keys. A sliding window makes one pass for each token."""
    run = _xl()
    scorer = Scorer(run.model, jax.device_get(run.variables["params"]), make_mesh(MeshConfig(), None, 4))
    count = 4 if protocol == "sliding" else 32768
    size = length + count - 1 if protocol == "sliding" else count
    split = Split(np.random.default_rng(0).integers(0, 256, size), np.array([size]), start_token=10)
    score: Callable[..., Any] = protocols.score_windows if protocol == "sliding" else protocols.score_memory
    return count / seconds(lambda: list(score(scorer, split, length, 1 if protocol == "sliding" else 128, None)))


@functools.cache
def _decoder(name: str) -> tuple[rp.Transformer, Any]:
    """SmolLM2, or the small model with this scheme."""
    if name == "smol":
        run = rp.load_pretrained(SMOL)
        return run.model, run.variables
    config = rp.ModelConfig(scheme=rp.make_scheme(name), vocab_size=256, num_layers=4, d_model=256, num_heads=4)
    model = rp.Transformer(config)
    return model, model.init(jax.random.key(0), np.zeros((1, 1), np.int32))


def generate(name: str, context: int, steps: int) -> None:
    jax.block_until_ready(rp.generate(*_decoder(name), np.ones((1, context), np.int32), steps))


def decode(name: str, context: int, steps: int) -> float:
    """Tokens a second from `rp.generate`, less the time that it takes to read the prompt and give one."""
    whole, prompt = (seconds(functools.partial(generate, name, context, count), 1.0) for count in (steps + 1, 1))
    return steps / (whole - prompt)


def bytes_for_a_token(name: str, keys: int) -> int:
    """The weights, and the cache."""
    model, variables = _decoder(name)
    cache = jax.eval_shape(lambda: empty_cache(model.config, 1, keys))
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((variables, cache)))


@functools.cache
def _smol_scorer() -> Scorer:
    (model, variables), mesh = _decoder("smol"), make_mesh(MeshConfig(), None, 1)
    return Scorer(model, jax.device_put(variables["params"], replicated(mesh)), mesh)


def score(length: int, chunks: int) -> float:
    """Tokens a second under the protocol `chunked`."""
    size = length * chunks
    scorer, split = (
        _smol_scorer(),
        Split(np.random.default_rng(0).integers(0, 49_152, size), np.array([size]), start_token=0),
    )
    return size / seconds(lambda: list(protocols.score_windows(scorer, split, length, length, None)))


def profile(job: str, *arguments: Any) -> dict[str, float]:
    """Of another function in this file."""
    return seconds_by_kind(lambda: globals()[job](*arguments))


if __name__ == "__main__":
    runtime.keep_freed_memory()
    with contextlib.suppress(KeyboardInterrupt), SCRATCH:
        serve(globals())

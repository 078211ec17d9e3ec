"""Times each feature through the interface that users call, cold and warm, in turn with what they would else pick.

A cold call is the first in a new process, once the model is loaded. Use an idle machine.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rounds import in_turn, peer_worker, ratio, worker
from worker import PYTHIA, SMOL

DISTIL = "distilbert/distilgpt2"

# Each is a function that both sides have, with its arguments.
FEATURES = {
    "notebook": [("notebook", PYTHIA, 20, 0), ("notebook", PYTHIA, 20, 0.9)],
    "generation": [
        ("generate", DISTIL, 1, 256, 32),
        ("generate", DISTIL, 1, 800, 200),
        ("generate", SMOL, 8, 64, 32),
        ("generate", PYTHIA, 32, 100, 100),
    ],
    "sinks": [("with_sinks", PYTHIA, 128, 64), ("with_sinks", PYTHIA, 1024, 64)],
    "hybrids": [("generate", "hybrid", 1, 256, 64), ("generate", "hybrid", 1, 6000, 256)],
    "encoders": [("encoder", 8, 128), ("encoder", 1, 2048)],
    "tasks": [("task", 16, 64, 1000), ("task", 64, 256, 50)],
    "harness": [("harness", DISTIL, 8), ("harness", PYTHIA, 96)],
    "export": [("export", PYTHIA), ("export", SMOL)],
}

_GENERATE = f"""
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained("{PYTHIA}", dtype="float32")
prompt = transformers.AutoTokenizer.from_pretrained("{PYTHIA}")("Once upon a time", return_tensors="pt")
model.generate(**prompt, max_new_tokens=20)
"""

# Paragraphs are the fastest way to give it the text: whole books take over twice as long.
_TOKENIZE = """
import pathlib, sys, huggingface_hub, numpy, tokenizers
tokenizer = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download("openai-community/gpt2", "tokenizer.json"))
texts = [each for path in pathlib.Path(sys.argv[1]).iterdir() for each in path.read_text().split("\\n\\n")]
numpy.concatenate([numpy.array(each.ids, "u2") for each in tokenizer.encode_batch(texts)]).tofile(sys.argv[2])
"""


def _print(title: object, ours: list[float], **peers: list[float]) -> None:
    """The first of each side's seconds is the cold one."""
    line = f"{title}: {ours[0]:.2f} s cold, {statistics.median(ours[1:]):.3f} s warm"
    for name, theirs in peers.items():
        line += f"; {theirs[0] / ours[0]:.2f} and {ratio(theirs[1:], ours[1:])} times {name}"
    print(line, flush=True)


def time_a_feature(case: tuple[object, ...], books: str, rounds: int) -> None:
    with (
        worker(sys.executable, "features_of_ours.py") as ours,
        peer_worker("features_of_peers.py") as best,
        worker(sys.executable, "features_of_peers.py") as installed,
    ):
        sides = {"best": best, "installed": installed, "ours": ours}
        found = in_turn(rounds + 1, {name: (side, "once", books, *case) for name, side in sides.items()}, warm_up=0)
    _print(case, found["ours"], **{"the peer at its best": found["best"], "it as installed": found["installed"]})


def time_commands(books: str, rounds: int, scratch: Path) -> None:
    """A command is cold with an empty cache of ours, and so builds the CPU's kernel."""

    def seconds(*arguments: object) -> float:
        shutil.rmtree(scratch / "shards", ignore_errors=True)
        command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
        subprocess.run(command, env=os.environ | {"RELPOS_CACHE": str(scratch)}, capture_output=True, check=True)
        return time.perf_counter() - start

    relpos, data = ["-m", "relpos_jax"], [f"--set=data.source={books}", "--set=data.tokenizer=openai-community/gpt2"]
    pairs = {
        "import": (["-c", "import relpos_jax"], ["-c", "import x_transformers"]),
        "relpos generate": (
            [*relpos, "generate", f"--set=init_from={PYTHIA}", "--prompt=Once upon a time", "--tokens=20"],
            ["-c", _GENERATE],
        ),
        "relpos tokenize": (
            [*relpos, "tokenize", *data, "--output", scratch / "shards"],
            ["-c", _TOKENIZE, books, scratch / "tokens.bin"],
        ),
    }
    for title, (ours, theirs) in pairs.items():
        found = in_turn(rounds + 1, {"ours": (seconds, *ours), "peer": (seconds, *theirs)}, warm_up=0)
        _print(title, found["ours"], **{"the peer": found["peer"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", help="a folder of text files, such as 25 MB of novels")
    parser.add_argument("--parts", nargs="+", choices=[*FEATURES, "commands"], default=[*FEATURES, "commands"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SCRATCH"] = scratch
        for part in arguments.parts:
            if part == "commands":
                time_commands(arguments.books, arguments.rounds, Path(scratch))
            for case in FEATURES.get(part, ()):
                time_a_feature(case, arguments.books, arguments.rounds)


if __name__ == "__main__":
    main()

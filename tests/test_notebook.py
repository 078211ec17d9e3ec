"""The example notebook in a real kernel, with the compiler as users have it."""

import os
import signal

import nbclient
import nbformat
import pytest

from tests.helpers import ROOT
from tests.jobs import PATIENCE, QUICK_COMPILER

pytestmark = pytest.mark.jobs

# The stop button sends SIGINT to the kernel. A run that has begun to log is pressed on here.
INTERRUPT = f"""
import logging, os, pathlib, threading, time

def press_stop(log=pathlib.Path("runs/sqrt/metrics.jsonl")):
    while '"step": 610' not in log.read_text():
        time.sleep(0.01)
    os.kill(os.getpid(), {int(signal.SIGINT)})

threading.Thread(target=press_stop).start()
try:
    rp.train("runs/sqrt", {{"train.steps": 10**6, "train.checkpoint_every": 10**6}})
except KeyboardInterrupt as stop:
    assert f"saved at step {{rp.load_run('runs/sqrt').step}}." in str(stop)
assert rp.load_run("runs/sqrt").step > 610 and not logging.root.handlers
"""

HOLDS = """
own = table["sqrt with memory"]
assert own[512] + 0.1 < min(own[32], table["rope with memory"][512])
assert abs(own[128] - table["sqrt long segments"][128]) < own[32] - own[128]
"""


def test_the_example_gives_a_table_a_plot_and_progress_bars_and_stop_saves(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "new_scheme.ipynb", as_version=4)
    notebook.cells += map(nbformat.v4.new_code_cell, (HOLDS, INTERRUPT))
    env = {name: value for name, value in os.environ.items() if name not in QUICK_COMPILER}
    nbclient.NotebookClient(notebook, timeout=PATIENCE).execute(cwd=tmp_path, env=env)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = {kind for output in outputs for kind in output.get("data", ())}
    assert {"text/html", "image/png", "application/vnd.jupyter.widget-view+json"} <= shown
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []

"""The package as a whole: its layers, its import, its public names and its examples."""

import ast
import doctest
import re

import pytest

import relpos_jax as rp
from relpos_jax.data.tasks import Task
from relpos_jax.data.tasks.registry import TASKS
from tests.helpers import ROOT
from tests.jobs import TINY, finish, python, read_csv

# A module may import from its own package and from later lines.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"lab"},
    {"study", "bench"},
    {"training"},
    {"evaluation"},
    {"runs"},
    {"config"},
    {"legacy", "pretrained"},
    {"data"},
    {"sharding", "optimizers"},
    {"model"},
    {"schemes"},
    {"attention"},
    {"distributed"},
    {"runtime", "tables", "scopes"},
    {"locks"},
    {"storage", "options", "arrays"},
    {"errors"},
]


def test_imports_point_down():
    for path in set((ROOT / "relpos_jax").rglob("*.py")) - {ROOT / "relpos_jax" / "__init__.py"}:
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        (level,) = (i for i, names in enumerate(LAYERS) if own in names)
        allowed = {own}.union(*LAYERS[level + 1 :])
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, *parts in ((prefix + name.name).split(".") for name in node.names):
                    # The package itself gathers the public names, and only the commands stand above it.
                    assert package != "relpos_jax" or (parts[0] in allowed if parts else own == "cli"), (path, parts)


def test_importing_loads_nothing_heavy_and_touches_no_device():
    script = """
import sys, relpos_jax, jax
heavy = {"matplotlib", "orbax.checkpoint", "triton", "jax.experimental.pallas", "jinja2", "tokenizers", "pooch"}
heavy |= {"huggingface_hub", "safetensors"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a device has been used.
"""
    with python("-c", script, "--a-flag-that-is-not-ours") as process:
        finish(process)


def test_every_public_name_is_documented():
    manual = "".join(
        (ROOT / "docs" / page).read_text("utf-8") for page in ("library.md", "python.md", "writing_a_scheme.md")
    )
    assert [name for name in rp.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


def test_the_docstrings_example_runs():
    assert doctest.testmod(rp.schemes.base) == (0, 1)


def readme_examples():
    return re.findall("```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)


def test_the_manuals_task_runs(monkeypatch):
    monkeypatch.setitem(TASKS, "first_letter", None)  # Another test's task may have the name, and gets it back.
    del TASKS["first_letter"]
    (example,) = re.findall("```python\n(.*?)```", (ROOT / "docs/data.md").read_text("utf-8"), re.DOTALL)
    exec(example, {"rp": rp})
    problems = Task("first_letter", 16).held_out("test", 5, 3)
    assert len(problems) == 3 and all(list(x.targets[x.scored]) == [x.targets[0], ord("\n")] for x in problems)


def test_the_readmes_model_runs():
    exec(readme_examples()[1], names := {})
    assert names["out"].shape == names["q"].shape and names["logits"].shape == (2, 200, 256)


@pytest.mark.jobs
def test_the_readmes_lab_runs_at_a_tiny_size(tmp_path, monkeypatch, corpus):
    def tiny(call):
        return lambda workdir, settings: call(workdir, TINY | {"data.source": corpus} | settings)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rp, "train", tiny(rp.train))
    monkeypatch.setattr(rp, "run_study", tiny(rp.run_study))
    exec(readme_examples()[0], names := {})
    assert [row["length"] for row in names["rows"]] == [64, 64, 1024, 1024]
    assert {row["variant"] for row in read_csv(tmp_path / "runs/compare/results.csv")} == {"alibi", "rope"}


@pytest.mark.parametrize(
    "page", ["README.md", "CONTRIBUTING.md", *(str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("docs/*.md")))]
)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text("utf-8"))
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []

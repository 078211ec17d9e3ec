"""The package as a whole: its layers, its import, its public names and its examples."""

import ast
import doctest
import graphlib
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
    {"distributed"},
    {"model"},
    {"schemes"},
    {"attention"},
    {"runtime", "tables", "scopes"},
    {"locks", "pools"},
    {"storage", "options", "arrays"},
    {"errors"},
]


def imports_by_module():
    """Maps each of the package's modules to those that it imports, inside functions and for type checking too."""
    paths = {".".join(x.relative_to(ROOT).with_suffix("").parts): x for x in (ROOT / "relpos_jax").rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def imported(node):
        if isinstance(node, ast.ImportFrom):
            return [next((x for x in [f"{node.module}.{each.name}"] if x in paths), node.module) for each in node.names]
        return [each.name for each in node.names] if isinstance(node, ast.Import) else []

    return {
        name: {each for node in ast.walk(ast.parse(path.read_text("utf-8"))) for each in imported(node)} & paths.keys()
        for name, path in paths.items()
    }


def test_imports_point_down_and_make_no_cycle():
    imports = imports_by_module()
    graphlib.TopologicalSorter(imports).prepare()
    del imports["relpos_jax"]
    for name, others in imports.items():
        own = name.split(".")[1]
        (level,) = (i for i, names in enumerate(LAYERS) if own in names)
        allowed = {own}.union(*LAYERS[level + 1 :])
        for _, *parts in (each.split(".") for each in others):
            # The package itself gathers the public names, and only the commands stand above it.
            assert parts[0] in allowed if parts else own == "cli", (name, parts)


def test_the_tour_names_every_file_of_the_core():
    imports, core, left = imports_by_module(), set(), ["relpos_jax.model.generate", "relpos_jax.model.attention"]
    while left:
        core.add(name := left.pop())
        is_a_kernel = name.startswith(("relpos_jax.attention.dispatch", "relpos_jax.attention.cpu"))
        left += [] if is_a_kernel else imports[name] - core
    tour = (ROOT / "docs" / "tour.md").read_text("utf-8")
    assert sorted(name for name in core if f"{name.replace('.', '/')}.py" not in tour) == []


def test_importing_loads_only_the_core_and_touches_no_device():
    script = """
import sys, relpos_jax, jax
heavy = {"matplotlib", "orbax.checkpoint", "triton", "jax.experimental.pallas", "jinja2", "tokenizers", "pooch"}
heavy |= {"huggingface_hub", "safetensors", "optax"}
heavy |= {f"relpos_jax.{name}" for name in ("lab", "data", "distributed", "locks", "runtime", "storage")}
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


def test_the_docstrings_examples_run():
    assert [doctest.testmod(each) for each in (rp.schemes.base, rp.attention.call)] == [(0, 1), (0, 2)]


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

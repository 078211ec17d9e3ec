"""The package as a whole: its layers, its import, its public names and its examples."""

import ast
import doctest
import re

import pytest

import relpos_jax as rp
from tests.helpers import ROOT
from tests.jobs import finish, python

# A module may import from its own line and from later ones.
LAYERS = [
    "__main__",
    "cli",
    "lab",
    "bench",
    "study",
    "training",
    "evaluation",
    "runs",
    "data",
    "mesh",
    "model",
    "schemes",
    "attention",
]
LAYERS += ["runtime", "tables", "storage", "bearings", "options", "arrays", "errors"]


def test_imports_point_down():
    for path in set((ROOT / "relpos_jax").rglob("*.py")) - {ROOT / "relpos_jax" / "__init__.py"}:
        own = LAYERS.index(path.relative_to(ROOT).parts[1].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("relpos_jax"):
                for name in node.names:
                    assert LAYERS.index(f"{node.module}.{name.name}".split(".")[1]) >= own, (path, node.module)


def test_importing_loads_nothing_heavy_and_touches_no_device():
    script = """
import sys, relpos_jax, jax
heavy = {"matplotlib", "orbax.checkpoint", "triton", "jax.experimental.pallas", "jinja2", "tokenizers", "pooch"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a device has been used.
"""
    with python("-c", script, "--a-flag-that-is-not-ours") as process:
        finish(process)


def test_every_public_name_is_documented():
    manual = (ROOT / "docs" / "library.md").read_text("utf-8")
    assert [name for name in rp.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_the_docstrings_example_runs():
    assert doctest.testmod(rp.schemes.base) == (0, 1)


def test_the_readmes_example_runs():
    (example,) = re.findall("```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    exec(example, names := {})
    assert names["out"].shape == names["q"].shape and names["logits"].shape == (2, 200, 256)


@pytest.mark.parametrize(
    "page", ["README.md", *(str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("docs/*.md")))]
)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text("utf-8"))
    assert [link for link in links if not ((ROOT / page).parent / link).exists()] == []

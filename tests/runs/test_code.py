"""The digest of a user's scheme moves with what it computes, and with nothing else."""

import importlib
import sys

import pytest

import relpos_jax as rp
from relpos_jax.runs import code
from tests.jobs import finish, python

HELPERS = "def shape(x):\n    return x * 2\n\ndef unused():\n    return 1\n"
SOURCE = '''
import dataclasses, fractions, functools, logging
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np, pandas
import relpos_jax as rp
import own_helpers

GAIN, TABLE, START, NAMES = 3, np.arange(4.0), nn.initializers.normal(0.5), {"x", "y"}

@dataclasses.dataclass(frozen=True)
class Knobs:
    width: int = 5
    def half(self):
        return self.width / 2

KNOBS = Knobs(width=6)
OTHERS = fractions.Fraction(31, 101), pandas.Series([32]), nn.FrozenDict(a=33), logging.getLogger()

def scaled(by):
    return lambda x: x * by

@jax.jit
def jitted(x, power=1):
    return x ** power + 11

@functools.cache
def cached():
    return 12

def recursive(n):
    return recursive(n - 1) if n else 13

closure, partial = scaled(14), functools.partial(scaled, 15)

class Base(rp.Scheme):
    factor = 16

    @property
    def extra(self):
        return 17

    @staticmethod
    def static():
        return 18

class Mine(Base):
    """A docstring."""
    option: float = 19.0

    def __post_init__(self):
        super().__post_init__()
        assert self.option != 21

    @nn.compact
    def terms(self, context):
        # A comment.
        uses = [jitted, cached, recursive, closure, partial, START, TABLE, KNOBS, NAMES, OTHERS]
        return rp.OffsetTerms(bias=-own_helpers.shape(GAIN) * sum(20 for _ in uses))

class Other(rp.Scheme):
    def terms(self, context):
        return 22
'''


@pytest.fixture
def digest(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def of(old="", new=""):
        assert old in SOURCE + HELPERS
        for name, text in (("own_helpers", HELPERS), ("own_module", SOURCE)):
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        return code.digest(importlib.import_module("own_module").Mine())

    return of


EDITS = [("bias=-own", "bias=+own"), ("= 3,", "= 4,"), ("4.0", "5.0"), ("0.5", "0.6"), ("=6", "=7"), ("/ 2", "/ 3")]
EDITS += [("power=1", "power=2"), ("x * 2", "x * 3"), *((str(n), "99") for n in (*range(11, 19), 20, 21, 31, 32, 33))]


@pytest.mark.parametrize("edit", EDITS, ids=str)
def test_an_edit_to_anything_that_it_reaches_moves_it(digest, edit):
    assert digest(*edit) != digest()


@pytest.mark.parametrize(
    "edit",
    [
        ("A comment.", "Two\n        # lines."),
        ("A docstring", "Other"),
        ("22", "23"),
        ("return 1\n", "return 2\n"),
        ("19.0", "2.0"),
    ],
    ids=str,
)
def test_comments_other_schemes_and_the_options_in_its_config_do_not(digest, edit):
    assert digest(*edit) == digest()


def test_it_is_the_same_in_another_process(digest, tmp_path):
    check = f"assert code.digest(own_module.Mine()) == {digest()!r}"
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r}); import own_module; from relpos_jax.runs import code; {check}"
    )
    with python("-c", script) as process:
        finish(process)


CELL = {"__name__": __name__, "rp": rp, "SLOPE": 1.0}
exec(
    """
@rp.register_scheme("in a cell")
class InACell(rp.Scheme):
    def terms(self, context):
        return rp.OffsetTerms(bias=SLOPE * context.offsets[None], first_offset=context.first_offset)
""",
    CELL,
)


def test_a_constant_changed_in_another_cell_is_used_and_warned_of(tmp_path, settings, warned, monkeypatch):
    settings |= {"model.scheme": "in a cell", "train.steps": 2}
    rp.train(tmp_path, settings)
    (before, _), _ = rp.evaluate(tmp_path), warned()
    monkeypatch.setitem(CELL, "SLOPE", -1.0)
    after, _ = rp.evaluate(tmp_path)
    assert "code has changed" in warned() and after["changes"].startswith("code=") and after["value"] != before["value"]
    assert rp.load_run(tmp_path).step == 2 and "code has changed" in warned()
    rp.train(tmp_path, {"train.steps": 3})
    assert "with other code for its scheme" in warned()

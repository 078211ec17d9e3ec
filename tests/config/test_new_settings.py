"""Adding an option or a section leaves old runs their names, their folders and their results."""

import dataclasses
import json

import pytest

import relpos_jax as rp
from relpos_jax import options, scopes
from relpos_jax.config import identity
from relpos_jax.config.schema import SECTIONS, RunConfig, TrainConfig
from relpos_jax.runs.folder import RunFolder
from relpos_jax.schemes.rope import Scaling
from relpos_jax.scopes import Scope, setting
from tests.helpers import unpack


@pytest.mark.parametrize("section", [options.schema(RunConfig)[name] for name in SECTIONS])
def test_every_setting_declares_what_it_bears_on(section):
    assert scopes.select(section(), set(Scope)).keys() == options.schema(section).keys()


@dataclasses.dataclass(frozen=True)
class LaterScaling(Scaling):
    truncate: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaterTrainConfig(TrainConfig):
    epsilon: float = setting(1e-8, Scope.WEIGHTS)
    colour: str = setting("red", Scope.SPEED)


def config(scaling, train):
    return RunConfig(model=rp.ModelConfig(scheme=rp.RoPE(scaling=scaling)), train=train)


def test_a_new_option_at_any_depth_names_a_run_only_once_it_is_set():
    def name(*parts):
        return identity.run_name(config(*parts), "corpus")

    old = name(Scaling("linear", 2), TrainConfig())
    assert name(LaterScaling("linear", 2), LaterTrainConfig(colour="blue")) == old
    assert name(LaterScaling("linear", 2), LaterTrainConfig(epsilon=1.0)) != old
    yarn = ("yarn", 2, 64)
    assert name(LaterScaling(*yarn, truncate=False), TrainConfig()) != name(Scaling(*yarn), TrainConfig())


def test_a_layer_names_a_run_by_what_it_sets():
    def name(*layers):
        return identity.run_name(RunConfig(model=rp.ModelConfig(scheme="rope", layers=layers)), "corpus")

    assert name({"window": 8}, {"scheme": "none"}) == "rope_none-seed0-8b6b0b6974"
    assert len({name({}), name({}, {}), name({"window": 8}), name({"window": "none"}), name({"scheme": "t5"})}) == 5


def test_a_new_option_is_fixed_on_resuming_as_it_declares():
    begun = config(None, LaterTrainConfig())
    changed = config(None, LaterTrainConfig(colour="blue", epsilon=1.0))
    assert identity.differences(begun, changed, scopes.FIXED_ONCE_BEGUN).keys() == {"train.epsilon"}


def test_a_run_that_is_older_than_a_section_or_an_option_opens(tmp_path):
    run = unpack("1", tmp_path) / "run"
    stored = json.loads((run / "config.json").read_text())
    del stored["mesh"], stored["model"]["activation"]
    (run / "config.json").write_text(json.dumps(stored))
    assert RunFolder(run).read_config().mesh == RunConfig().mesh and rp.load_run(run).step == 2


@pytest.mark.parametrize(
    ("value", "expected"), [(2, 2), (2.5, 2.5), ([1, 2], (1.0, 2.0)), ("none", None), (None, None)]
)
def test_a_union_takes_each_of_its_types(value, expected):
    found = options.convert(value, float | tuple[float, ...] | None, "slope")
    assert found == expected and type(found) is type(expected)


@pytest.mark.parametrize("value", ["steep", True, ["steep"], float("nan")])
def test_a_union_refuses_any_other(value):
    with pytest.raises(rp.RelposError, match=r"slope must be .* Or else: slope must be"):
        options.convert(value, float | tuple[float, ...] | None, "slope")

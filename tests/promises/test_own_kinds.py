"""A user's scheme keeps its kind, even where we have since shipped one of that name."""

import runpy

import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.config import identity
from relpos_jax.config.schema import RunConfig
from tests.helpers import ROOT, assert_close, unpack

pytestmark = pytest.mark.usefixtures("own_registrations")


def test_a_run_of_the_first_release_opens_with_its_own_kerple_and_never_with_ours(tmp_path):
    run = unpack("1-own-kerple", tmp_path / "run")
    from_its_config = run / "config.json"
    for call in (rp.load_run, rp.evaluate, rp.train, lambda _: rp.train(tmp_path / "new", from_its_config)):
        with pytest.raises(rp.RelposError, match="'kerple' is a scheme of your own, and not the built-in"):
            call(run)

    own = runpy.run_path(str(ROOT / "examples" / "kerple.py"))["Kerple"]
    loaded = rp.load_run(run)
    assert type(loaded.model.config.scheme) is type(rp.make_scheme("kerple")) is own
    logits, _ = loaded.model.apply(loaded.variables, loaded.encode("to be")[None])
    assert_close(logits[0, -1, :3], np.array([-1.1601938, -0.2764243, 0.4197049]))


@pytest.mark.jobs
def test_ours_and_the_users_stay_apart_even_with_the_same_weights_and_options(tmp_path, settings):
    settings |= {"model.scheme": "xpos", "model.memory_length": 0, "train.steps": 1}
    ours = rp.train(tmp_path / "ours", settings).model.config

    @rp.register_scheme("xpos")
    class Own(rp.Scheme):
        pass

    theirs = rp.train(tmp_path / "theirs", settings).model.config
    assert (type(ours.scheme), type(theirs.scheme)) == (rp.XPos, Own)
    assert rp.load_run(tmp_path / "ours").model.config == ours
    assert rp.ModelConfig(scheme=rp.XPos().to_plain()).scheme == rp.XPos()
    assert len({identity.run_name(RunConfig(model=model), "corpus") for model in (ours, theirs)}) == 2
    with pytest.raises(rp.RelposError, match="holds a run with"):
        rp.train(tmp_path / "theirs", settings | {"model.scheme": rp.XPos()})

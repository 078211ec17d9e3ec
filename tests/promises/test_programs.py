"""A program written against a release keeps working: its names, flags and settings, and the numbers that it gets."""

import pytest

import relpos_jax as rp
from tests.promises import recorded
from tests.promises.recorded import released


def test_every_exported_name_takes_its_old_arguments():
    now = recorded.signatures()
    for name, old in released("signatures").items():
        assert now[name]["positional"][: len(old["positional"])] == old["positional"], name
        assert set(old["keyword"]) <= {*now[name]["keyword"], *now[name]["positional"]}, name


def test_every_flag_and_setting_keeps_its_default():
    assert released("flags").items() <= recorded.flags().items()
    in_the_changelog = {"eval.max_tokens": None}
    assert (released("defaults") | in_the_changelog).items() <= recorded.defaults().items()


def test_memory_and_cache_gain_no_field():
    # Users unpack them, and checkpoints hold them.
    assert rp.Memory._fields == ("inputs", "valid", "document_id")
    assert rp.Cache._fields == ("keys", "values", "valid", "document_id")


@pytest.mark.parametrize("name", recorded.MODELS)
def test_parameters_keep_their_paths_and_a_seed_its_weights_and_dropout(name):
    old, now = released("models")[name], recorded.first_weights_and_logits(name)
    assert now.keys() == old.keys()
    for path in old:
        assert now[path] == {"shape": old[path]["shape"], "sum": pytest.approx(old[path]["sum"], abs=1e-4)}, path

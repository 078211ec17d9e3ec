"""Every scheme goes through training, checkpoints, meshes and every protocol."""

import pytest

import relpos_jax as rp
from tests.helpers import SCHEMES
from tests.jobs import losses
from tests.pretrained.folders import write_llama
from tests.programs import keep_programs  # noqa: F401

pytestmark = pytest.mark.jobs


def test_a_study_measures_each_and_explains_what_random_positions_cannot_do(tmp_path, settings):
    del settings["model.scheme"]
    settings |= {"model.memory_length": 0, "train.steps": 2, "eval.protocols": ["chunked", "memory"]}
    rows = rp.run_study(tmp_path, settings | {"study.schemes": [*SCHEMES, "randomized"]})[::2]
    rows = [row for row in rows if row["length"] == 16]
    (missing,) = (row for row in rows if row["value"] is None)
    assert len(rows) == 2 * (len(SCHEMES) + 1) and (missing["variant"], missing["protocol"]) == ("randomized", "memory")
    assert "cannot have memory" in missing["note"]


@pytest.mark.parametrize(("kinds", "memory_length"), [(SCHEMES, 8), (["randomized"], 0)])
def test_a_hybrid_trains_resumes_and_streams_on_a_mesh_as_on_one_device(tmp_path, settings, kinds, memory_length):
    layers = [{"scheme": SCHEMES.get(kind, kind)} for kind in kinds]
    settings |= {"model.layers": layers, "model.num_layers": len(layers), "model.memory_length": memory_length}
    settings |= {"model.num_kv_heads": 2, "train.segment_length": 72, "train.steps": 3, "train.schedule_steps": 3}
    settings |= {"eval.protocols": ["memory" if memory_length else "chunked"], "train.learning_rate": 1e-3}
    mesh = {"mesh.fsdp": 2, "mesh.tensor": 2}
    rp.train(tmp_path / "one", settings)
    rp.train(tmp_path / "four", settings | mesh | {"train.steps": 2})
    rp.train(tmp_path / "four", {"train.steps": 3})
    assert dict(losses(tmp_path / "four")) == pytest.approx(dict(losses(tmp_path / "one")), abs=1e-4)
    one, four = rp.evaluate(tmp_path / "one", {"mesh.data": 1}), rp.evaluate(tmp_path / "four", mesh)
    assert four[0]["value"] == pytest.approx(one[0]["value"], abs=1e-4)


@pytest.mark.parametrize("origin", ["a run", "a pretrained model"])
def test_rerope_takes_over_from_a_trained_rope_with_its_options(tmp_path, settings, corpus, origin):
    given = {"eval.lengths": [32], "eval.protocols": ["chunked"], "mesh.data": 1}
    if origin == "a run":
        rp.train(tmp_path / "run", settings | {"model.scheme": rp.RoPE(base=3), "model.d_model": 16})
    else:
        given |= {"init_from": write_llama(tmp_path / "llama", rope_theta=3.0), "data.source": corpus}

    def score(**scheme):
        return rp.evaluate(tmp_path / "run", given | {f"model.scheme.{key}": x for key, x in scheme.items()})[0]

    plain, wide, narrow = score(), score(kind="rerope", max_distance=32), score(kind="rerope", max_distance=2)
    assert wide["value"] == pytest.approx(plain["value"], abs=1e-6) != narrow["value"]
    assert "model.scheme.kind=rerope" in wide["changes"] and "base" not in wide["changes"]

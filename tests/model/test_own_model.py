"""A model from outside the package, with only `init_memory` and `__call__`."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import relpos_jax as rp
from examples.gated_attention import GatedTransformer
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.model.invariants import check_model
from relpos_jax.model.weights import weight_roles
from tests.data.files import load
from tests.helpers import ROOT, assert_close, random_tokens, random_variables, scan
from tests.jobs import losses

DECAY = {"rate": 0.9}


@rp.register_model("recurrent")
class Recurrent(nn.Module):
    """Its state is no `Memory`, does not start at zero, and never quite forgets."""

    config: rp.ModelConfig

    def setup(self):
        self.embed = nn.Embed(self.config.vocab_size, self.config.d_model)

    def init_memory(self, batch_size):
        return {"sum": jnp.ones((self.config.d_model, batch_size)), "id": jnp.full(batch_size, -1)}

    def __call__(self, tokens, memory, document_ids=None, token_mask=None, deterministic=True):
        def step(memory, each):
            x, ids = each
            total = DECAY["rate"] * jnp.where(ids == memory["id"], memory["sum"], 1) + x.T
            return {"sum": total, "id": ids}, total.T

        ids = jnp.zeros_like(tokens) if document_ids is None else document_ids
        memory, sums = jax.lax.scan(step, memory, (self.embed(tokens).swapaxes(0, 1), ids.T))
        return self.embed.attend(sums.swapaxes(0, 1)), memory


@rp.register_model("careless")
class Careless(rp.Transformer):
    def __call__(self, tokens, memory, **_):
        return super().__call__(tokens[:, ::-1], memory)


def small(architecture, **options):
    return rp.ModelConfig(architecture=architecture, scheme="alibi", vocab_size=11, d_model=8, num_heads=2, **options)


def test_the_example_streams_and_generates_the_logits_of_one_pass():
    model, tokens = GatedTransformer(small("gated", window=5, memory_length=4)), random_tokens(2, 14)
    variables, ids = random_variables(model, tokens), np.cumsum(tokens < 2, axis=1) % 2
    apply = jax.jit(model.apply)
    assert_close(scan(model, variables, tokens, None, 3, ids)[0], apply(variables, tokens, None, ids)[0])
    sample = rp.generate(model, variables, tokens[:, :6], 9, temperature=2.0, key=jax.random.key(0))
    assert_close(sample.logits, apply(variables, np.hstack([tokens[:, :6], sample.tokens[:, :-1]]))[0][:, 5:])
    roles = weight_roles(model.config)
    assert roles["GatedBlock_0"]["Dense_0"]["kernel"].is_matrix and not roles["Embed_0"]["embedding"].is_matrix


@pytest.mark.parametrize(
    ("architecture", "faults"),
    [("gated", []), ("recurrent", ["further back"]), ("careless", ["across document_ids"])],
)
def test_the_check_says_what_a_model_does_that_would_make_its_scores_wrong(architecture, faults):
    found = list(check_model(small(architecture)))
    assert len(found) == len(faults) and all(fault in each for fault, each in zip(faults, found, strict=True))


@pytest.mark.jobs
def test_any_state_trains_resumes_and_streams_exactly_on_a_mesh(tmp_path, settings, corpus):
    settings |= {"model.architecture": "recurrent", "mesh.data": 2, "train.schedule_steps": 6}
    rp.train(tmp_path / "whole", settings)
    rp.train(tmp_path / "halves", settings | {"train.steps": 3})
    run = rp.train(tmp_path / "halves", {"train.steps": 6})
    assert losses(tmp_path / "halves") == losses(tmp_path / "whole") and type(run.model) is Recurrent

    targets = load(corpus).splits["test"].tokens.astype(np.int32)
    logits, _ = run.model.apply(run.variables, np.append(10, targets[:-1])[None], run.model.init_memory(1))
    bits = -log_softmax(np.float64(logits[0]), -1)[np.arange(len(targets)), targets].mean() / np.log(2)
    row, _ = rp.evaluate(tmp_path / "whole", {"eval.protocols": ["memory"], "eval.lengths": [2]})
    assert row["value"] == pytest.approx(bits, abs=1e-5)


@pytest.mark.jobs
def test_the_examples_study_runs_and_its_run_opens_where_the_model_is_imported(tmp_path, corpus, relpos, monkeypatch):
    monkeypatch.chdir(ROOT)
    sizes = ["train.steps=2", "model.d_model=8", "eval.lengths=[16, 32]", "eval.protocols=[memory, chunked, context]"]
    given = [f"--set={each}" for each in (*sizes, f"data.source={corpus}", "imports=[examples.gated_attention]")]
    relpos("study", "--config", "examples/gated_attention.toml", "--workdir", tmp_path, *given)
    rows = rp.run_study(tmp_path, tmp_path / "rerun.json")
    assert {row["variant"] for row in rows} == {"ours", "gated"} and all(row["value"] is not None for row in rows)
    assert "class GatedBlock" in (tmp_path / "report.html").read_text()
    assert relpos("generate", "--workdir", tmp_path / "runs" / rows[-1]["run"], "--prompt=to").out.startswith("to")


@pytest.mark.jobs
def test_a_study_retrains_it_after_an_edit(tmp_path, settings, monkeypatch):
    settings |= {"model.architecture": "recurrent"}
    before = rp.run_study(tmp_path, settings)
    assert rp.run_study(tmp_path, settings) == before and not (tmp_path / "outdated").exists()
    monkeypatch.setitem(DECAY, "rate", 0.5)
    assert rp.run_study(tmp_path, settings) == rp.run_study(tmp_path / "fresh", settings) != before


def test_a_model_that_is_unknown_or_misshapen_is_refused(tmp_path, settings):
    with pytest.raises(rp.RelposError, match=r"Did you mean 'gated'.*import its module"):
        rp.train(tmp_path, settings | {"model.architecture": "gatd"})
    with pytest.raises(rp.RelposError, match="must be a Flax module with a field `config`"):
        rp.register_model("dense")(nn.Dense)


def test_a_scaling_follows_each_documents_length_in_a_model_of_your_own():
    scaling = {"type": "dynamic", "factor": 4, "original_max_position_embeddings": 4}
    model = GatedTransformer(dataclasses.replace(small("gated", num_layers=1), scheme=rp.RoPE(scaling=scaling)))
    variables, texts = random_variables(model, random_tokens(1, 1)), [random_tokens(1, n)[0] for n in (7, 20)]
    found = Scorer.on_devices(jax.devices()[:1], model, variables["params"], None).score_answers(
        [(x[:1], x[1:]) for x in texts]
    )
    for text, own in zip(texts, found, strict=True):
        logits, _ = jax.jit(model.apply)(variables, text[None, :-1])
        assert_close(own.nats, -jax.nn.log_softmax(logits[0])[np.arange(len(text) - 1), text[1:]])

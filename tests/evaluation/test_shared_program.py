import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.attention import dispatch
from relpos_jax.attention.dispatch import attend
from relpos_jax.data.split import Split
from relpos_jax.distributed import MeshConfig, make_mesh, one_device
from relpos_jax.evaluation import batching, programs, protocols, scorer, shared_program
from tests.attention import interpreters
from tests.helpers import SCHEMES, assert_close, random_tokens, tiny_model

# One document is longer than the widest window, and the whole takes more than one call.
SPLIT = Split(random_tokens(1, 2300)[0], np.array([1, 30, 1400, 1406, 2300]), start_token=10)
EVERY_KIND = [{"scheme": SCHEMES[kind]} for kind in ("xpos", "fox", "deberta")]
EVERY_KIND += [{"scheme": rp.ReRoPE(max_distance=3, log_length=3)}, {"scheme": SCHEMES["shaw"], "window": 5}]


def losses(own):
    found = [protocols.score_memory(own, SPLIT, window, 32, None, may_recut=True) for window in (9, 1024)]
    found += [protocols.score_windows(own, SPLIT, *sizes, None) for sizes in ((7, 7), (700, 300))]
    return [protocols.in_order(each, SPLIT) for each in found]


@pytest.mark.parametrize(
    ("scheme", "options", "devices"),
    [
        (rp.RoPE(), {"key_shift": True}, 1),
        (rp.TransformerXL(), {"num_layers": 1, "window": 20}, 2),
        pytest.param(rp.ALiBi(), {"num_layers": 5, "layers": EVERY_KIND}, 1, marks=pytest.mark.exhaustive),
    ],
)
def test_one_program_gives_each_tokens_loss_under_every_protocol_and_length(monkeypatch, scheme, options, devices):
    model, variables = tiny_model(scheme, **options)
    own = scorer.Scorer(model, variables["params"], make_mesh(MeshConfig(data=devices), None, 1))
    traced, scan = [], programs.scan
    monkeypatch.setattr(programs, "scan", lambda *arguments: traced.append(None) or scan(*arguments))
    shared = losses(own)
    assert len(traced) == 1 or devices > 1
    monkeypatch.setattr(shared_program, "suits", lambda *_: False)
    assert_close(shared, losses(own), 1e-4)


@pytest.mark.kernels
@pytest.mark.parametrize("kernel", ["gpu", "tpu"])
@pytest.mark.parametrize("kind", ["xl", "t5"])
def test_it_gives_the_same_losses_on_an_accelerators_kernel(monkeypatch, kernel, kind):
    def losses():
        own, split = scorer.Scorer(model, variables["params"], one_device()), SPLIT.head(40)
        found = [protocols.score_memory(own, split, 5, 4, None, may_recut=True)]
        return [protocols.in_order(each, split) for each in (*found, protocols.score_windows(own, split, 9, 9, None))]

    model, variables = tiny_model(SCHEMES[kind], num_layers=1)
    expected, calls = losses(), []
    monkeypatch.setattr(batching, "is_cpu", lambda _: False)
    monkeypatch.setattr(shared_program, "_ON_AN_ACCELERATOR", shared_program.Sizes(16, 16, 32))
    monkeypatch.setattr(dispatch, "attend", lambda x, _: calls.append(None) or attend(x, getattr(interpreters, kernel)))
    assert_close(losses(), expected)
    assert len(calls) == 1
    jax.clear_caches()


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "learned"},
        {"scheme": "randomized"},
        {"scheme": "cope"},
        {"scheme": rp.RoPE(scaling={"type": "dynamic", "factor": 2, "original_max_position_embeddings": 8})},
        {"window": 8, "sinks": 2},
        {"backend": "reference"},
        {"d_model": 1024},
    ],
    ids=str,
)
def test_a_model_that_it_would_change_or_slow_keeps_its_own_programs(options):
    def shares(**options):
        return scorer.Scorer(rp.Transformer(rp.ModelConfig(**options)), {}, one_device())._can_share_a_program(8)

    assert shares(scheme="alibi") and not shares(**{"scheme": "alibi"} | options)

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import relpos_jax as rp
from relpos_jax.model.linear import matmul
from relpos_jax.model.weights import initial_weights
from tests.helpers import apply, assert_close, load_vectors, normal, random_tokens, random_variables, tiny_model


def recorded_xl_parameters(z, meta):
    params = {"embedding": z["transformer.word_emb.emb_layers.0.weight"], "logit_bias": z["crit.out_layers.0.bias"]}
    for i in range(meta["n_layer"]):
        w = {key.removeprefix(f"transformer.layers.{i}."): value for key, value in z.items()}
        projections = [*np.split(w["dec_attn.qkv_net.weight"], 3), w["dec_attn.o_net.weight"]]
        layer = {name: {"kernel": x.T} for name, x in zip(("query", "key", "value", "out"), projections, strict=True)}
        for name, source in (("up", "pos_ff.CoreNet.0"), ("down", "pos_ff.CoreNet.3")):
            layer[name] = {"kernel": w[f"{source}.weight"].T, "bias": w[f"{source}.bias"]}
        for name, source in (("attention_norm", "dec_attn.layer_norm"), ("feed_forward_norm", "pos_ff.layer_norm")):
            layer[name] = {"scale": w[f"{source}.weight"], "bias": w[f"{source}.bias"]}
        params[f"layer_{i}"] = layer
        params[f"positions_{i}"] = {
            "r_proj": w["dec_attn.r_net.weight"].T.reshape(meta["d_model"], meta["n_head"], -1),
            "content_bias": w["dec_attn.r_w_bias"],
            "position_bias": w["dec_attn.r_r_bias"],
        }
    return params


@pytest.mark.parametrize("backend", ["reference", "blockwise", "cpu"])
def test_the_recorded_transformer_xl_across_four_segments(backend):
    z, meta = load_vectors("xl_model")
    config = rp.ModelConfig(
        scheme=rp.TransformerXL(shared=(), clamp_len=meta["clamp_len"]),
        vocab_size=meta["vocab_size"],
        num_layers=meta["n_layer"],
        d_model=meta["d_model"],
        num_heads=meta["n_head"],
        head_dim=meta["d_head"],
        d_ff=meta["d_inner"],
        memory_length=meta["mem_len"],
        window=meta["mem_len"] if meta["same_length"] else None,
        norm="post",
        backend=backend,
    )
    model, variables = rp.Transformer(config), {"params": recorded_xl_parameters(z, meta)}
    for start in (model.init_memory, model.init_cache):
        tokens = np.hstack(z["tokens"])
        logits, _ = rp.scan_segments(model, variables, tokens, start(len(tokens)), meta["segment_len"])
        assert_close(jax.nn.log_softmax(logits), np.hstack(z["log_probs"]))


@functools.cache
def count(**options):
    model = rp.Transformer(rp.ModelConfig(num_layers=3, d_model=8, num_heads=2, backend="reference", **options))
    variables = random_variables(model, random_tokens(1, 1))
    return sum(x.size for x in jax.tree.leaves(variables))


SHARINGS = [
    (rp.T5(), 32 * 2),
    (rp.T5(shared=()), 3 * 32 * 2),
    (rp.TransformerXL(), 2 * 8 + 3 * 64),
    (rp.TransformerXL(shared=("r_proj",)), 3 * 2 * 8 + 64),
    (rp.Shaw(2, 1), 3 * 2 * 16),
    (rp.Shaw(2, 1, per_head=True, shared=("key_table",)), 32 + 3 * 32),
    (rp.ALiBi(), 0),
    (rp.ALiBi(learned=True), 3 * 2),
    (rp.ALiBi(learned=True, shared=("log_slopes",)), 2),
    (rp.Learned(max_length=5), 5 * 8),
]


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(("scheme", "extra"), SHARINGS)
def test_parameter_counts_follow_the_sharing(scheme, extra, remat):
    how = {"remat": remat, "scan_layers": remat}
    assert count(scheme=scheme, **how) - count(scheme=rp.NoPositions()) == extra


@pytest.mark.parametrize("scheme", [scheme for scheme, _ in SHARINGS])
def test_a_scan_over_layers_gives_each_its_own_weights_and_its_share_of_the_schemes(scheme):
    (unrolled, variables), tokens = tiny_model(scheme, num_layers=3, backend="cpu"), random_tokens(1, 5)
    scanned = rp.Transformer(dataclasses.replace(unrolled.config, scan_layers=True))
    traced = jax.jit(scanned.apply).trace(variables, tokens)
    assert [step.params["length"] for step in traced.jaxpr.eqns if step.primitive.name == "scan"] == [3]
    assert_close(traced.lower().compile()(variables, tokens), jax.jit(unrolled.apply)(variables, tokens), 1e-5)


def test_untied_embeddings_add_one_matrix():
    assert count(tie_embeddings=False) - count() == 256 * 8


@pytest.mark.exhaustive
def test_remat_and_a_scan_over_layers_change_no_result_even_with_dropout():
    def run(**how):
        how |= {"dropout": 0.2, "attention_dropout": 0.2, "backend": "blockwise"}
        model, variables = tiny_model(rp.TransformerXL(), memory_length=3, **how)

        def loss(variables):
            key = jax.random.key(0)
            return rp.scan_segments(model, variables, random_tokens(2, 8), None, 4, dropout_key=key)[0].std()

        return jax.jit(jax.value_and_grad(loss))(variables)

    assert_close(run(remat=True, scan_layers=True), run(), 1e-5)


def test_each_segment_gets_its_own_dropout():
    (model, variables), tokens = tiny_model(rp.ALiBi(), dropout=0.3), np.tile(random_tokens(1, 4), 2)
    logits, _ = rp.scan_segments(model, variables, tokens, None, 4, dropout_key=jax.random.key(0))
    assert abs(logits[:, :4] - logits[:, 4:]).max() > 0.1


def test_schemes_start_from_the_same_shared_weights_and_layers_from_different_ones():
    configs = (rp.ModelConfig(scheme=scheme, d_model=8) for scheme in (rp.NoPositions(), rp.TransformerXL()))
    plain, xl = (jax.jit(initial_weights, static_argnums=0)(config, jax.random.key(3)) for config in configs)
    assert_close({name: xl[name] for name in plain}, plain, 0)
    assert (xl["positions_0"]["r_proj"] != xl["positions_1"]["r_proj"]).all()
    assert (xl["layer_0"]["up"]["kernel"] != xl["layer_1"]["up"]["kernel"]).all()


@pytest.mark.parametrize("scheme", [rp.Sinusoidal(), rp.Learned()])
def test_absolute_positions_tell_equal_tokens_apart_and_restart_in_each_segment(scheme):
    model, variables = tiny_model(scheme)
    logits, _ = rp.scan_segments(model, variables, np.ones((1, 8), int), None, 4)
    assert abs(logits[0, 0] - logits[0, 1]).max() > 1e-3
    assert_close(logits[:, :4], logits[:, 4:])


def test_the_products_own_gradient_matches_finite_differences():
    # A central difference of a product is exact at any step, and a long one keeps float32's rounding out of it.
    inputs = tuple(map(jax.numpy.asarray, normal(0, (2, 3, 4), (4, 5))))
    check_grads(matmul, inputs, order=1, modes=["rev"], eps=0.5, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("token", [11, -100])
def test_a_token_out_of_range_is_refused_or_under_jit_gives_nan(token):
    (model, variables), tokens = tiny_model(rp.ALiBi()), np.array([[1, token]])
    with pytest.raises(rp.RelposError, match=f"id {token}, but vocab_size is 11"):
        model.apply(variables, tokens)
    assert np.isnan(jax.jit(model.apply)(variables, tokens)[0][0, 1]).all()


@pytest.mark.parametrize("target", [-1, 11])
def test_a_target_outside_the_vocabulary_has_no_loss(target):
    model, variables = tiny_model(rp.ALiBi())
    losses, _ = apply(model, variables, np.array([[1, 2, 3]]), np.array([[0, target, 10]]), method="token_losses")
    assert np.isnan(losses.nats).tolist() == [[False, True, False]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, v, x: m.apply(v, x[0]), r"tokens must have shape \[batch, length\]"),
        (lambda m, v, x: m.apply(v, x * 1.0), "tokens must be integer"),
        (lambda m, v, x: m.apply(v, x[:, :0]), "tokens is empty"),
        (lambda m, v, x: m.apply(v, x, m.init_memory(3)), "memory.inputs must have shape .*batch=2"),
        (lambda m, v, x: m.apply(v, x, None, x[:, :2]), "document_ids must have shape"),
        (lambda m, v, x: m.apply(v, x, token_mask=x), "token_mask must be boolean"),
        (lambda m, v, x: rp.scan_segments(m, v, x, None, 0), "segment_length must be at least 1"),
        (lambda *_: rp.ModelConfig(d_model=10), r"d_model \(10\) must be a multiple of num_heads \(4\)"),
        (lambda *_: rp.ModelConfig(backend="blokwise"), "Did you mean 'blockwise'"),
        (lambda *_: rp.ModelConfig(dropout=1.0), "dropout must be at least 0 and below 1"),
    ],
)
def test_mistakes_are_refused_by_name(call, message):
    with pytest.raises(rp.RelposError, match=message):
        call(*tiny_model(rp.ALiBi(), memory_length=2), random_tokens(2, 4))


@pytest.mark.parametrize("kind", ["sinusoidal", "learned"])
def test_absolute_positions_start_at_each_document_on_request(kind):
    tokens, documents = random_tokens(1, 9), np.array([[0, 0, 0, 0, 1, 1, 1, 1, 1]])
    plain, variables = tiny_model(rp.make_scheme(kind))
    model, _ = tiny_model(rp.make_scheme(kind, per_document=True))
    alone, _ = apply(plain, variables, tokens[:, 4:])
    assert_close(apply(model, variables, tokens, None, documents)[0][:, 4:], alone)
    assert np.abs(apply(plain, variables, tokens, None, documents)[0][:, 4:] - alone).max() > 0.01

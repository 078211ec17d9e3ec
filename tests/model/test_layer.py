"""RelativeAttention in users' own models."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import relpos_jax as rp
from tests.helpers import assert_close, normal


class TwoLayers(nn.Module):
    remat: bool = False

    @nn.compact
    def __call__(self, x):
        scheme, layer = rp.T5(), nn.remat(rp.RelativeAttention) if self.remat else rp.RelativeAttention
        for name in ("first", "second"):
            q, k, v = (nn.DenseGeneral((2, 4))(x) for _ in range(3))
            x += layer(scheme, name=name)(q, k, v).reshape(x.shape)
        return x


@pytest.mark.parametrize("remat", [False, True])
def test_a_linen_model_gets_a_table_and_a_gradient_for_each_layer(remat):
    (x,), model = normal(0, (2, 6, 8)), TwoLayers(remat)
    variables = jax.jit(model.init)(jax.random.key(0), x)
    gradient = jax.jit(jax.grad(lambda v: model.apply(v, x).std()))(variables)["params"]
    assert list(variables) == ["params"]
    assert all(abs(gradient[name]["table"]).max() > 0 for name in ("first", "second"))


def test_an_nnx_model_trains_the_layer_through_the_bridge():
    # Flax 0.12.12 cannot import its own NNX under jax 0.12.2.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    (x,) = normal(0, (2, 6, 2, 4))

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.query = nnx.Linear(4, 4, rngs=rngs)
            self.attention = nnx.bridge.ToNNX(rp.RelativeAttention(rp.T5()), rngs=rngs).lazy_init(x, x, x)

        def __call__(self, x):
            return self.attention(self.query(x), x, x)

    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
    optimizer.update(model, nnx.jit(nnx.grad(lambda model: ((model(x) - x) ** 2).mean()))(model))
    table = model.attention.table[...]
    assert (table[0] > 0).all()  # It has begun to attend to each token itself.
    assert_close(model(x), rp.RelativeAttention(rp.T5()).apply({"params": {"table": table}}, model.query(x), x, x))


def test_dropout_applies_only_when_asked_for():
    (x,), layer = normal(0, (1, 6, 2, 4)), rp.RelativeAttention(rp.ALiBi(), dropout=0.5)
    dropped = layer.apply({}, x, x, x, deterministic=False, rngs={"dropout": jax.random.key(0)})
    assert_close(layer.apply({}, x, x, x), rp.RelativeAttention(rp.ALiBi()).apply({}, x, x, x), 0)
    assert abs(dropped - layer.apply({}, x, x, x)).max() > 0.1


X = np.zeros((1, 4, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({"scheme": rp.Sinusoidal()}, (X, X, X), "absolute positions"),
        ({"window": 0}, (X, X, X), "window must be at least 1"),
        ({"backend": "refrence"}, (X, X, X), "Did you mean 'reference'"),
        ({}, (X[0], X, X), "q must have shape"),
        ({}, (X[:, :, :1], X, X), "k has 2 heads, which must divide the 1 of q"),
        ({}, (X, X[:, :, :1], X), "v must have shape .*heads=1"),
        ({}, (X, X, X[:, :3]), "v must have shape .*length=4"),
        ({}, (X, X[:, :3], X[:, :3]), "k has 3 positions and q has 4"),
        ({}, (X, X, X, np.ones((1, 4))), "key_mask must be boolean"),
        ({}, (X, X, X, None, np.ones((1, 3), int)), "document_ids must have shape"),
    ],
)
def test_mistakes_are_refused_by_name(options, inputs, message):
    with pytest.raises(rp.RelposError, match=message):
        rp.RelativeAttention(**{"scheme": rp.ALiBi()} | options).apply({}, *inputs)

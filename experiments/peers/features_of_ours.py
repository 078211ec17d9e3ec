"""Our side of features.py. Each function takes a text and its case, and returns the call to time."""

import dataclasses
import itertools

import jax
from feature_inputs import Call, new_folder, new_prompts, place_of, random_tokens, requests, serve_features

import relpos_jax as rp


def notebook(text: str, model: str, steps: int, top_p: float) -> Call:
    run, prompts = rp.load_pretrained(model), new_prompts(text)
    choices = {"temperature": 1.0, "top_p": top_p, "key": jax.random.key(0)} if top_p else {}
    return lambda: [run.generate(each, steps, **choices) for each in itertools.islice(prompts, 5)]


def generate(_: str, model: str, rows: int, length: int, steps: int) -> Call:
    run, prompt = rp.load_pretrained(place_of(model)), random_tokens(rows, length)
    return lambda: jax.block_until_ready(rp.generate(run.model, run.variables, prompt, steps, keep_logits=False))


def with_sinks(_: str, model: str, window: int, steps: int) -> Call:
    run, prompt = rp.load_pretrained(model), random_tokens(1, window)
    streaming = rp.Transformer(dataclasses.replace(run.model.config, window=window, sinks=4))
    return lambda: jax.block_until_ready(rp.generate(streaming, run.variables, prompt, steps, keep_logits=False))


def encoder(_: str, rows: int, length: int) -> Call:
    layer, x = rp.RelativeAttention(rp.T5(), causal=False), jax.random.normal(jax.random.key(0), (rows, length, 8, 64))
    variables = layer.init(jax.random.key(0), x[:1, :1], x[:1, :1], x[:1, :1])
    gradients = jax.jit(jax.grad(lambda *inputs: layer.apply(*inputs).sum(), (0, 1, 2, 3)))
    return lambda: jax.block_until_ready([gradients(variables, x, x, x) for _ in range(5)])


def task(_: str, rows: int, length: int, steps: int) -> Call:
    settings = {"data.source": "task:copy", "data.task_length": length // 4, "model.scheme": "alibi"}
    settings |= {"train.batch_size": rows, "train.segment_length": length, "train.validate_every": 0}
    return lambda: rp.train(new_folder(), settings | {"train.steps": steps})


def harness(text: str, model: str, count: int) -> Call:
    backend = rp.lm_eval_model(rp.load_pretrained(model))
    return lambda: backend.generate_until(requests(text, count))


def export(_: str, model: str) -> Call:
    run = rp.load_pretrained(model)
    return lambda: rp.export(run, new_folder())


if __name__ == "__main__":
    serve_features(globals())

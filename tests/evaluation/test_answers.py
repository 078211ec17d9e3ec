"""Prompts and answers that are scored together get the losses that each has alone."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import relpos_jax as rp
from relpos_jax.data.batch import Batch
from relpos_jax.evaluation import batching, programs, scorer
from tests.helpers import assert_close, random_tokens, tiny_model
from tests.pretrained.folders import write_llama, write_llama_with_tokenizer

DYNAMIC = {"type": "dynamic", "factor": 4, "original_max_position_embeddings": 8}


def alone(model, variables, tokens):
    logits, _ = jax.jit(model.apply)(variables, np.array([tokens[:-1]]))
    return -log_softmax(np.float64(logits[0]), -1)[np.arange(len(tokens) - 1), tokens[1:]]


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        (rp.Learned(max_length=40), {}),
        (rp.RoPE(scaling=DYNAMIC), {}),
        (rp.RoPE(), {"window": 6, "sinks": 2, "key_shift": True, "memory_length": 5}),
    ],
)
def test_packing_padding_and_shared_inputs_change_no_loss(scheme, options, monkeypatch):
    monkeypatch.setattr(scorer, "_PACKED_WIDTH", 32)
    monkeypatch.setattr(batching, "TOKENS_PER_CALL", 128)
    monkeypatch.setattr(scorer, "_READ_OUT_AT_ONCE", 8)
    model, variables = tiny_model(scheme, num_layers=1, **options)
    texts = [random_tokens(1, length, seed)[0].tolist() for seed, length in enumerate([13, 3, 41, 13, 3, 13, 13, 3])]
    texts.append([*texts[0][:-1], 0])
    pairs = [(each[: len(each) // 2], each[len(each) // 2 :]) for each in texts]
    found = scorer.Scorer.on_devices(
        jax.devices()[:1], model, variables["params"], scheme.longest_segment(40)
    ).score_answers(pairs)
    for text, losses in zip(texts, found, strict=True):
        assert_close(losses.nats, alone(model, variables, text)[len(text) // 2 - 1 :])


def test_token_losses_has_one_for_each_token_after_the_start_at_any_length(tmp_path):
    run, text = rp.load_pretrained(write_llama_with_tokenizer(tmp_path, adds=1)), "a cat, a café " * 9
    assert_close(rp.token_losses(run, text), alone(run.model, run.variables, run.encode(text)))
    assert rp.token_losses(run, "").shape == (0,)


def test_a_long_text_needs_memory_for_neither_its_scores_nor_its_logits(tmp_path):
    run = rp.load_pretrained(write_llama(tmp_path, vocab_size=4096))
    tokens = jax.ShapeDtypeStruct((1, 2**16), "int32")
    program = programs.activations.lower(run.model, run.variables["params"], Batch(*[tokens] * 4)).compile()
    memory = program.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 2**16 * 4096 / 4

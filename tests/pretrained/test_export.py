"""Export, read back by our own loader. test_against_transformers.py has transformers read it."""

import dataclasses
import hashlib

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.pretrained import export
from tests.helpers import assert_close, random_tokens, tiny_model
from tests.pretrained.folders import write_llama, write_llama_with_tokenizer

YARN = {"type": "yarn", "factor": 2, "original_max_position_embeddings": 16}


def logits(run):
    return jax.jit(run.model.apply)(run.variables, random_tokens(1, 24))[0]


def test_the_command_writes_a_scaled_model_in_shards_with_its_tokenizer(tmp_path, relpos, monkeypatch):
    monkeypatch.setattr(export, "_BYTES_IN_A_FILE", 4000)
    theirs = write_llama_with_tokenizer(tmp_path / "theirs", adds=1)
    scaling = '--set=model.scheme.scaling={type="yarn", factor=2, original_max_position_embeddings=16}'
    relpos("export", f"--set=init_from={theirs}", scaling, "--output", tmp_path / "ours")
    before, after = rp.load_pretrained(theirs), rp.load_pretrained(tmp_path / "ours")
    assert after.model.config == dataclasses.replace(before.model.config, scheme=rp.RoPE(scaling=YARN))
    assert_close(after.variables, before.variables, 0)
    assert (after.encode("cat").tolist(), after.stop_tokens) == (before.encode("cat").tolist(), (2,))
    assert after.context_length == 32 and len(list(tmp_path.glob("ours/*.safetensors"))) > 1
    assert "is not empty" in relpos("export", f"--set=init_from={theirs}", "--output", theirs, status=2).err


def a_run(tmp_path, scheme, **options):
    model, variables = tiny_model(scheme, **{"logit_bias": False} | options)
    return dataclasses.replace(rp.load_pretrained(write_llama(tmp_path / "llama")), model=model, variables=variables)


def test_what_a_family_lacks_is_folded_into_the_weights_where_that_is_exact(tmp_path):
    run = a_run(tmp_path, rp.RoPE(interleaved=True), scale=0.9, ff_bias=False, norm_bias=False, qkv_bias=True)
    rp.export(run, tmp_path / "ours")
    assert_close(logits(rp.load_pretrained(tmp_path / "ours")), logits(run))


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        (rp.TransformerXL(), {}, "model.scheme.kind = xl"),
        (rp.ReRoPE(), {}, "model.scheme.kind = rerope"),
        (rp.ALiBi(learned=True), {}, "model.scheme.learned = true"),
        (rp.RoPE(), {"logit_bias": True}, "gpt_neox, lacks model.logit_bias = true"),
        (rp.RoPE(), {"key_shift": True}, "lacks model.key_shift = true"),
        (rp.RoPE(), {"norm_type": "rms", "gated": True, "ff_bias": False, "window": 8, "sinks": 2}, "model.sinks = 2"),
        (rp.RoPE(), {"window": 8}, "lacks model.window = 8"),
    ],
)
def test_anything_else_is_refused_with_the_option_in_the_way(tmp_path, scheme, options, message):
    with pytest.raises(rp.RelposError, match=message):
        rp.export(a_run(tmp_path, scheme, **options), tmp_path / "ours")
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]


def test_a_model_that_is_only_measured_keeps_its_matrices_in_bfloat16_for_the_same_logits(tmp_path):
    wide, narrow = (rp.load_pretrained(write_llama(tmp_path), dtype=each) for each in ("float32", "bfloat16"))
    assert {(x.ndim, str(x.dtype)) for x in jax.tree.leaves(narrow.variables)} == {(1, "float32"), (2, "bfloat16")}
    assert_close(logits(narrow), logits(dataclasses.replace(narrow, variables=wide.variables)), 0)
    assert 0 < np.abs(logits(narrow) - logits(wide)).max() < 0.2


def test_a_job_hashes_a_folder_once(tmp_path, corpus, monkeypatch):
    def spy(file, name, original=hashlib.file_digest):
        hashed.append(file.name)
        return original(file, name)

    hashed, folder = [], write_llama(tmp_path / "llama")
    monkeypatch.setattr(hashlib, "file_digest", spy)
    rp.evaluate(tmp_path / "run", {"init_from": folder, "data.source": corpus, "eval.lengths": [16]})
    assert hashed.count(str(folder / "model.safetensors")) == 1

"""Our own loader reads an export back. test_against_transformers.py has transformers read it."""

import dataclasses
import hashlib
import json
import shutil

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.pretrained import export
from tests.helpers import assert_close, random_tokens, tiny_model
from tests.pretrained.folders import TEMPLATE, write_chat_model, write_llama, write_llama_with_tokenizer
from tests.programs import keep_programs  # noqa: F401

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


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def test_a_tuned_model_has_all_that_its_base_model_came_with_after_that_has_gone(tmp_path, corpus):
    base = write_chat_model(tmp_path / "base", adds=1)
    tuning = {"data.source": corpus, "train.steps": 1, "train.batch_size": 4, "mesh.data": 1}
    rp.train(tmp_path / "first", tuning | {"init_from": base})
    shutil.rmtree(base)
    rp.train(tmp_path / "second", tuning | {"init_from": tmp_path / "first"})
    shutil.rmtree(tmp_path / "first")
    rp.export(tmp_path / "second", ours := tmp_path / "ours")
    assert (ours / "chat_template.jinja").read_text() == TEMPLATE and read(ours, "generation_config")["top_p"] == 0.9
    assert (read(ours, "tokenizer_config")["pad_token"], read(ours, "config")["pad_token_id"]) == ("<unk>", 0)


def test_the_command_exports_the_best_checkpoint_of_the_run_that_it_starts_from(tmp_path, settings, relpos):
    settings |= {"model.scheme": "rope", "model.logit_bias": False, "eval.checkpoint": "best"}
    rp.train(tmp_path / "run", settings | {"train.steps": 2, "train.validate_every": 2})
    newest = rp.train(tmp_path / "run", {"train.steps": 3, "train.validate_every": 0, "eval.checkpoint": "newest"})
    relpos("export", f"--set=init_from={tmp_path / 'run'}", "--checkpoint=best", "--output", tmp_path / "ours")
    best = rp.load_run(tmp_path / "run", checkpoint="best")
    assert best.step != newest.step
    assert_close(logits(rp.load_pretrained(tmp_path / "ours")), logits(best), 1e-5)


@pytest.mark.parametrize(("adds", "is_tuned", "expected"), [(1, False, [1]), (None, False, []), (None, True, [1])])
def test_the_exported_tokenizer_starts_a_text_as_the_model_is_prompted(tmp_path, adds, is_tuned, expected):
    import tokenizers

    run = rp.load_pretrained(write_chat_model(tmp_path / "base", adds))
    if is_tuned:
        run = dataclasses.replace(run, tokenizer=run.tokenizer.with_ends(1, [2], starts_prompts=True))
    rp.export(run, tmp_path / "ours")
    ids = tokenizers.Tokenizer.from_file(str(tmp_path / "ours/tokenizer.json")).encode("cat").ids
    assert ids == expected + run.encode("cat")[1:].tolist() == run.encode_prompt("cat").tolist()


def test_a_model_with_a_window_keeps_its_length_and_its_window(tmp_path):
    rp.export(
        rp.load_pretrained(write_llama(tmp_path / "base", model_type="mistral", sliding_window=4)), tmp_path / "ours"
    )
    config = read(tmp_path / "ours", "config")
    assert (config["max_position_embeddings"], config["sliding_window"]) == (16, 4)


def test_proportional_scaling_takes_the_rotated_share_and_keeps_whole_heads(tmp_path):
    table = {"rope_type": "proportional", "factor": 2}
    rp.export(
        theirs := rp.load_pretrained(write_llama(tmp_path / "base", rope_parameters=table, partial_rotary_factor=0.5)),
        tmp_path / "ours",
    )
    for run in (theirs, rp.load_pretrained(tmp_path / "ours")):
        assert run.model.config.scheme == rp.RoPE(scaling=table | {"partial_rotary_factor": 0.5})
        assert run.context_length == 32


def test_a_write_that_fails_is_a_message_and_leaves_nothing(tmp_path, monkeypatch):
    import safetensors.numpy

    run, save = rp.load_pretrained(write_llama(tmp_path / "llama")), safetensors.numpy.save_file
    monkeypatch.setattr(safetensors.numpy, "save_file", lambda tensors, path, _: save(tensors, path / "no" / "file"))
    with pytest.raises(rp.RelposError, match="could not be written"):
        rp.export(run, tmp_path / "ours")
    assert [path.name for path in tmp_path.iterdir()] == ["llama"]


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
        (rp.RoPE(sections=(1, 1)), {}, r"lacks model.scheme.sections = \[1, 1\]"),
        (rp.RoPE(rotary_dim=2, scaling={"type": "proportional"}), {}, "lacks model.scheme.rotary_dim = 2"),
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

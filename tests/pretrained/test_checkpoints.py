"""A checkpoint loads whole, or is refused by name. Nothing here needs the network or PyTorch."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import relpos_jax as rp
from tests.helpers import assert_close, random_tokens
from tests.jobs import finish, python
from tests.pretrained.folders import write_llama


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_a_folder_with_no_tokenizer_gives_its_model_and_says_why_it_cannot_encode(tmp_path):
    run = rp.load_pretrained(write_llama(tmp_path))
    assert (run.step, run.training_length, run.model.config.kv_heads) == (0, 16, 1)
    stored = load_file(tmp_path / "model.safetensors")["model.layers.1.self_attn.k_proj.weight"]
    assert_close(run.variables["params"]["layer_1"]["key"]["kernel"], stored.T, 0)
    assert np.isfinite(jax.jit(run.model.apply)(run.variables, random_tokens(1, 4))[0]).all()
    with pytest.raises(rp.RelposError, match=r"has no tokenizer\.json"):
        run.encode("to be")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "gemma"}, "Unknown family of model 'gemma'"),
        ({"attn_logit_softcapping": 50.0}, "not built.*attn_logit_softcapping = 50.0"),
        ({"quantization_config": {"bits": 4}}, "not built.*quantization_config"),
        ({"hidden_act": "mish"}, "Unknown hidden_act 'mish'"),
        ({"rope_scaling": {"type": "mrope", "factor": 2}}, "mrope"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "sections": [1]}}, "sections"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1]}}, "no use for mrope_section"),
        ({"num_hidden_layers": 3}, r"layers\.2\.input_layernorm\.weight is missing"),
        ({"num_hidden_layers": 1}, "9 tensors are left over"),
        ({"intermediate_size": 7}, r"has the shape \(8, 12\), but config\.json gives \(8, 7\)"),
        ({"tie_word_embeddings": True}, r"lm_head\.weight differs"),
        ({"hidden_size": "wide"}, "hidden_size must be an integer"),
    ],
)
def test_a_config_that_would_give_another_model_is_refused(tmp_path, options, message):
    with pytest.raises(rp.RelposError, match=message):
        rp.load_pretrained(write_llama(tmp_path, **options))


def test_a_bias_that_the_config_does_not_have_is_left_over_but_a_stale_buffer_is_not(tmp_path):
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2, np.float32)}
    edit_tensors(write_llama(tmp_path), lambda tensors: tensors.update(stale))
    rp.load_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"lm_head.bias": np.ones(256, np.float32)}))
    with pytest.raises(rp.RelposError, match=r"left over.*lm_head\.bias"):
        rp.load_pretrained(tmp_path)


def test_a_cut_off_file_and_a_missing_shard_are_named(tmp_path):
    weights = write_llama(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(rp.RelposError, match="was not fully downloaded"):
        rp.load_pretrained(tmp_path)
    weights.unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "part-2.safetensors"}}))
    with pytest.raises(rp.RelposError, match=r"has no part-2\.safetensors"):
        rp.load_pretrained(tmp_path)


@pytest.mark.jobs
def test_no_network_is_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    with python("-m", "relpos_jax", "generate", "--set=init_from=some/model", "--prompt=a") as process:
        errors = finish(process, status=2)
    assert "could not be had from the Hugging Face hub" in errors and "Traceback" not in errors

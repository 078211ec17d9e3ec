"""Other people's weights must give other people's numbers."""

import json
import math
import os
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests.helpers import ROOT, assert_close
from tests.pretrained.folders import write_chat_model

pytestmark = pytest.mark.peers

LENGTH = 40
SIZES = {"vocab_size": 50, "hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 6}
LLAMA = {"intermediate_size": 40, "num_key_value_heads": 2, "max_position_embeddings": 64}
ORIGINAL = {"original_max_position_embeddings": 16}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.1, 1.3, 2], "long_factor": [1.2, 2, 3, 5]}


def scaled(length=64, **rope):
    return "llama", LLAMA | {"max_position_embeddings": length, "rope_parameters": {"rope_theta": 500.0} | rope}


MODELS = {
    "gpt2": ("gpt2", {"n_positions": 64}),
    "gpt2, varied": (
        "gpt2",
        {"n_inner": 20, "scale_attn_weights": False, "tie_word_embeddings": False, "activation_function": "relu"},
    ),
    "neox": ("gpt_neox", {"intermediate_size": 40}),
    "neox, varied": (
        "gpt_neox",
        {
            "intermediate_size": 40,
            "use_parallel_residual": False,
            "attention_bias": False,
            "hidden_act": "gelu_fast",
            "layer_norm_eps": 0.01,
            "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "partial_rotary_factor": 0.5} | ORIGINAL,
        },
    ),
    "bloom": ("bloom", {}),
    "llama": ("llama", LLAMA),
    "llama, varied": (
        "llama",
        LLAMA | {"head_dim": 12, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", LLAMA | {"sliding_window": 7}),
    "qwen2": ("qwen2", LLAMA | {"sliding_window": 7}),
    "qwen2, sliding": ("qwen2", LLAMA | {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 12, "attention_bias": True}),
    "qwen3, sliding": ("qwen3", LLAMA | {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 2}),
    "smollm3": ("smollm3", LLAMA | {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "smollm3, sliding": (
        "smollm3",
        LLAMA | {"no_rope_layers": [0, 1, 1], "use_sliding_window": True, "sliding_window": 5, "pad_token_id": 0},
    ),
    "olmo2": ("olmo2", LLAMA),
    "gemma3": (
        "gemma3_text",
        LLAMA
        | {"head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 7, "sliding_window_pattern": 2}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0},
    ),
    "mpt": ("mpt", {"attn_config": {"clip_qkv": 0.8, "softmax_scale": 0.5}, "max_seq_len": 64}),
    "linear": scaled(rope_type="linear", factor=3.0),
    "dynamic, within": scaled(rope_type="dynamic", factor=3.0),
    "dynamic, past": scaled(16, rope_type="dynamic", factor=3.0),
    "yarn": scaled(rope_type="yarn", factor=4.0, **ORIGINAL),
    "yarn, varied": scaled(
        rope_type="yarn",
        factor=4.0,
        truncate=False,
        mscale=0.7,
        mscale_all_dim=1.2,
        beta_fast=2.0,
        beta_slow=0.2,
        **ORIGINAL,
    ),
    "llama3": scaled(rope_type="llama3", factor=4.0, low_freq_factor=0.3, high_freq_factor=2.0, **ORIGINAL),
    "longrope, within": scaled(128, **LONGROPE, original_max_position_embeddings=LENGTH),
    "longrope, own factor": scaled(**LONGROPE, **ORIGINAL, factor=2.7),
    "longrope, past": scaled(**LONGROPE, **ORIGINAL),
    "proportional": scaled(rope_type="proportional", partial_rotary_factor=0.6),
    "proportional, stretched": scaled(rope_type="proportional", partial_rotary_factor=0.5, factor=2.0),
    "proportional, neox": ("gpt_neox", {"intermediate_size": 40, "rope_parameters": {"rope_type": "proportional"}}),
    "proportional, gemma3": (
        "gemma3_text",
        LLAMA
        | {"head_dim": 12, "sliding_window": 7, "sliding_window_pattern": 2}
        | {"rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
    ),
}
TOKENS = np.random.default_rng(0).integers(0, 50, (2, LENGTH))


def make(name, folder, dtype="float32", **saving):
    """Saves a random model, with its norms and biases perturbed, and returns its logits."""
    import torch
    import transformers

    torch.manual_seed(0)
    family, options = MODELS[name]
    config = transformers.AutoConfig.for_model(family, **SIZES | options, bos_token_id=1, eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_((weight + 0.15 * torch.randn_like(weight)).to(getattr(torch, dtype)))
        logits = model(torch.tensor(TOKENS)).logits.numpy()
    model.to(getattr(torch, dtype)).save_pretrained(folder, **saving)
    return logits


def logits_of(run):
    return jax.jit(run.model.apply)(run.variables, TOKENS)[0]


@pytest.fixture(scope="module", params=MODELS)
def loaded(request, tmp_path_factory):
    """Gives a model's family, its logits in transformers, and the model as we load it."""
    folder = tmp_path_factory.mktemp("theirs")
    return MODELS[request.param][0], make(request.param, folder), rp.load_pretrained(folder)


def test_a_tiny_model_gives_transformers_logits_in_one_pass_and_through_the_cache(loaded):
    _, expected, run = loaded
    assert_close(logits_of(run), expected)
    if run.model.config.is_relative:
        model = rp.Transformer(run.model.config.streaming(LENGTH, memory_length=LENGTH - 1))
        assert_close(rp.scan_segments(model, run.variables, TOKENS, model.init_cache(2), 7)[0], expected)


def exported_logits(run, folder):
    import torch
    import transformers

    rp.export(run, folder)
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        return model(torch.tensor(TOKENS)).logits.numpy()


def test_what_was_loaded_is_exported_as_it_came(loaded, tmp_path):
    family, expected, run = loaded
    assert_close(exported_logits(run, tmp_path / "ours"), expected)
    assert json.loads((tmp_path / "ours/config.json").read_text())["model_type"] == family


IN_TRANSFORMERS_4 = """
import sys, numpy, torch, transformers
assert transformers.__version__.startswith("4.57")
for folder in sys.argv[2:]:
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(sys.argv[1], return_tensors="pt")
    with torch.no_grad():
        numpy.save(f"{folder}/logits", transformers.AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits)
"""


@pytest.mark.skipif("TRANSFORMERS_4" not in os.environ, reason="`make test-peers` installs that version apart.")
def test_every_export_gives_the_same_logits_in_transformers_4(tmp_path, monkeypatch):
    expected, text = {}, "A cat sat at the inn, and at a hat.\nSo it was."
    monkeypatch.setitem(SIZES, "vocab_size", 261)
    ids = rp.load_pretrained(write_chat_model(tmp_path / "tokenizer", adds=1)).encode(text)
    monkeypatch.setitem(globals(), "TOKENS", np.int64(ids[None]))
    names = [name for name in MODELS if "proportional" not in name]  # That version lacks this scaling.
    for number, name in enumerate(names):
        expected[name] = make(name, write_chat_model(tmp_path / name, adds=1))
        rp.export(rp.load_pretrained(tmp_path / name), tmp_path / f"ours_{number}")
    folders = [tmp_path / f"ours_{number}" for number in range(len(names))]
    older = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4"]}
    subprocess.run([sys.executable, "-c", IN_TRANSFORMERS_4, text, *folders], env=older, check=True)
    found = {name: np.load(folder / "logits.npy") for name, folder in zip(names, folders, strict=True)}
    assert [name for name in names if not abs(found[name] - expected[name]).max() < 1e-4] == []


FAMILIES = ["gpt2", "neox", "bloom", "llama", "mistral", "qwen2", "qwen3", "smollm3", "olmo2", "gemma3", "mpt"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tuned_model_is_exported_with_its_scaling(name, tmp_path, corpus, monkeypatch):
    monkeypatch.setitem(SIZES, "vocab_size", 256)
    before = make(name, tmp_path / "theirs")
    tuning = {"init_from": tmp_path / "theirs", "data.source": corpus, "mesh.data": 1, "train.learning_rate": 0.01}
    tuning |= {"train.steps": 2, "train.batch_size": 2, "train.segment_length": 64}
    if name in ("neox", "llama", "qwen3", "smollm3", "olmo2"):
        tuning["model.scheme.scaling"] = {"type": "yarn", "factor": 4, **ORIGINAL}
    run = rp.train(tmp_path / "run", tuning)
    assert abs(logits_of(run) - before).max() > 0.1
    assert_close(exported_logits(run, tmp_path / "ours"), logits_of(run))


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": rp.RoPE(interleaved=True, rotary_dim=2), "scale": 0.9, "ff_bias": False, "memory_length": 8},
        {"scheme": rp.Learned(max_length=99), "memory_length": 0, "norm_bias": False},
        {"scheme": "alibi", "activation": "exact_gelu", "ff_bias": False, "norm_bias": False},
        {"scheme": "rope", "norm_type": "rms", "gated": True, "num_kv_heads": 2},
        {"scheme": "rope", "norm_type": "rms", "gated": True, "qkv_bias": True, "ff_bias": False},
    ],
    ids=str,
)
def test_a_model_that_was_trained_here_is_exported_with_its_tokenizer(tmp_path, settings, options):
    import transformers

    settings |= {f"model.{key}": value for key, value in (options | {"logit_bias": False, "d_model": 16}).items()}
    length = 16 if options["scheme"] == "alibi" else LENGTH  # Its export must run past that.
    settings |= {"data.tokenizer": "bpe:260" if "gated" in options else "bytes", "train.segment_length": length}
    run = rp.train(tmp_path / "run", settings)
    assert_close(exported_logits(run, tmp_path / "ours"), logits_of(run))
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours"), "to be\n café cafe\u0301 \x00 東"
    assert tokenizer(text).input_ids == run.encode(text)[1:].tolist() and tokenizer.eos_token_id is not None
    assert tokenizer.decode(run.encode(text)[1:], skip_special_tokens=True) == text


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_shards_in_half_precision_load(tmp_path, dtype):
    expected = make("llama", tmp_path, dtype, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_close(logits_of(rp.load_pretrained(tmp_path)), expected)


@pytest.mark.parametrize(
    ("name", "renamed"),
    [("yarn", {}), ("neox, varied", {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"})],
)
def test_the_older_spellings_of_rope_mean_the_same(tmp_path, name, renamed):
    expected = make(name, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {renamed.get(key, key): rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    config["rope_scaling"] = {"type": rope.pop("rope_type")} | rope
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_close(logits_of(rp.load_pretrained(tmp_path)), expected)


def test_a_real_model_scores_a_text_as_transformers_does(tmp_path):
    import torch
    import transformers

    name, text = "EleutherAI/pythia-70m", (ROOT / "LICENSE").read_text()
    settings = {"init_from": name, "data.source": ROOT / "LICENSE", "eval.split": "all"}
    row, _ = rp.evaluate(tmp_path, settings | {"eval.lengths": [128], "eval.protocols": ["chunked"]})

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor([model.config.bos_token_id, *tokenizer(text, add_special_tokens=False).input_ids])
    with torch.no_grad():
        logits = torch.cat([model(chunk[None]).logits[0] for chunk in ids[:-1].split(128)])
    nats = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum").item()
    assert row["value"] == pytest.approx(nats / math.log(2) / len(text.encode()), abs=5e-4)
    assert len(json.loads((tmp_path / "config.json").read_text())["origin"]["revision"]) == 40


def test_the_t5_example_gives_transformers_logits_and_translates():
    import torch
    import transformers

    example = runpy.run_path(str(ROOT / "examples" / "translate_with_t5.py"))
    weights, tokenizer = example["load"]()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(example["NAME"])
    source = np.array([tokenizer.encode("translate English to German: Thank you.").ids])
    target = np.random.default_rng(0).integers(0, 32000, (1, 2 * source.shape[1]))  # More queries than keys.
    with torch.no_grad():
        expected = model(torch.tensor(source), decoder_input_ids=torch.tensor(target)).logits.numpy()
    assert_close(example["decode"](weights, target, example["encode"](weights, source)), expected, 1e-3)
    assert example["translate"]("The house is wonderful.") == "Das Haus ist wunderbar."

import gzip

import jax
import pytest

from relpos_jax import RelposError
from relpos_jax.config import parse
from relpos_jax.config.schema import RunConfig
from relpos_jax.model.weights import weight_shapes
from tests.jobs import flags
from tests.programs import keep_programs  # noqa: F401

COPY = {"data.source": "task:copy", "data.task_length": 2}
TOML = '[model.scheme]\nkind = "t5"\nnum_buckets = 8\n\n[data]\nsource = "café.txt"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.toml").write_text(TOML, encoding, newline=newline)
    expected = {"model": {"scheme": {"kind": "t5", "num_buckets": 8}}, "data": {"source": "café.txt"}}
    assert parse.read(tmp_path / "a.toml", []) == expected


def test_a_config_that_unpacks_to_a_great_size_is_refused_without_being_unpacked(tmp_path):
    (tmp_path / "a.toml.gz").write_bytes(gzip.compress(b"#" * 2**24) * 256)
    with pytest.raises(RelposError, match="The limit is 16,777,216 characters"):
        parse.read(tmp_path / "a.toml.gz")


def test_imports_takes_the_path_of_a_file(tmp_path):
    (tmp_path / "own_scheme.py").write_text(
        "import relpos_jax as rp\n@rp.register_scheme('own')\nclass Own(rp.T5): ..."
    )
    given = parse.read(None, [f"imports=['{tmp_path / 'own_scheme.py'}']", "model.scheme=own"])
    assert type(RunConfig.from_settings(given).model.scheme).__name__ == "Own"


def test_set_takes_toml_and_bare_words_and_a_new_kind_drops_the_old_options(tmp_path):
    (tmp_path / "a.toml").write_text(TOML, "utf-8")
    given = [
        "model.scheme.left=2",
        "model.scheme.kind=shaw",
        "eval.protocols=[chunked, memory]",
        "train.clip_norm=none",
    ]
    config = RunConfig.from_settings(parse.read(tmp_path / "a.toml", given))
    assert (config.model.scheme.left, config.eval.protocols, config.train.clip_norm) == (2, ("chunked", "memory"), None)
    assert RunConfig.from_settings(config.to_settings()) == config
    assert jax.tree.leaves(weight_shapes(config.model)["positions_0"])[0].shape == (19, 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train.step": 5}, "Did you mean 'train.steps'"),
        ({"trian.steps": 5}, "Did you mean 'train'"),
        ({"train.steps": "many"}, "train.steps must be an integer"),
        ({"train.steps": 2**31}, "train.steps must be from 0 to 2^31 - 1"),
        ({"train.learning_rate": "nan"}, "must be finite"),
        ({"model.scheme": "rop"}, "Did you mean 'rope'"),
        ({"model.vocab_size": 100}, "the tokenizer has 256 ids"),
        ({"eval.lengths": 64}, "must be a list"),
        ({"eval.protocols": "[slidng]"}, "Did you mean 'sliding'"),
        ({"mesh.data": 3}, "must be a multiple of mesh.data"),
        ({"mesh.tensor": 3}, "must be a multiple of mesh.tensor"),
        ({"mesh.data": 4, "mesh.tensor": 4}, "there are 4 devices"),
        ({"train.batch_size": 4000}, "is too short"),
        ({"data.source": "enwiki8"}, "Did you mean 'enwik8'"),
        ({"data.source": "task:coppy"}, "Did you mean 'task:copy'"),
        ({"data.source": "task:copy"}, "problems of up to 34 tokens"),
        ({"model.d_model": 10**6}, "The model is too large"),
        ({"model.memory_length": 10**13}, "The model is too large"),
        ({"model.d_model": 10**9}, "d_model must be at most 16,777,216"),
        ({"model.num_layers": 10**6}, "num_layers must be at most 1,024"),
        ({"model.scheme.num_buckets": 10**6}, "num_buckets must be at most 16,384"),
        (COPY | {"train.batch_size": 10**9}, "and the limit is 268,435,456"),
        (COPY | {"eval.lengths": [10**9]}, "over the limit of 65,536"),
        ({"data.source": "task:lag", "data.task_length": 10**6}, "the size 1,000,000 is over the limit of 65,536"),
        (COPY | {"eval.lengths": [2**16], "eval.problems": 10**6}, "and the limit is 67,108,864"),
        ({"study.seeds": [1, 2]}, "study.seeds has no effect on a single run"),
        ({"model.window": 3, "model.layers": "[{window=4}]"}, "model.window = 3 has no effect"),
        ({"model.layers": '[{scheme="rope"}]', "model.scheme.gain": 2}, "model.scheme has no effect"),
        (COPY | {"eval.split": "all"}, "task:copy never ends"),
        ({"eval.source": "nowhere.txt"}, "there is no file or folder"),
        ({"eval.lengths": "[" * 5000 + "]" * 5000}, "nested too deeply"),
        ({"eval.model" + ".a" * 5000: 1}, "nested too deeply"),
        ({"eval.model" + ".a" * 40: 1}, "The limit is 32 levels"),
        ({"imports": "[nowhere.py]"}, "there is no file nowhere.py"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(tmp_path, corpus, relpos, change, message):
    printed = relpos("train", "--workdir", tmp_path / "run", *flags(corpus, change), status=2).err
    assert message in printed.splitlines()[-1] and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stduy"], "Did you mean 'study'"),
        (["study", "--config", "nowhere.toml"], "there is no file nowhere.toml"),
        (["study", "--set", "train.steps"], "KEY=VALUE"),
        (["study", "--shard", "2/2"], "--shard must be I/N"),
        (["study", "--num-processes", "2"], "go together"),
        (["eval", "--workdir", "nowhere"], "not a run folder"),
        (["generate", "--prompt=a", f"--tokens={3 * 10**9}"], "--tokens must be at most 1,048,576"),
    ],
)
def test_a_wrong_command_line_is_refused(relpos, arguments, message):
    assert message in relpos(*arguments, status=2).err

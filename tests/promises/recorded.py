"""What users' programs and folders rely on, as plain data. release.json holds it as the first release gave it."""

import dataclasses
import functools
import inspect
import json
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import relpos_jax as rp
from relpos_jax import legacy
from relpos_jax.cli.main import make_parser
from relpos_jax.config import parse
from relpos_jax.config.layering import flatten
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.dataset import open_dataset
from relpos_jax.distributed import one_device
from relpos_jax.study import legacy as earlier_studies
from relpos_jax.study.plan import make_plan
from relpos_jax.training.state import initial_state


def released(part):
    return json.loads(Path(__file__).with_name("release.json").read_text())[part]


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int = 3
    depth: int | None = None


@rp.register_scheme("pinned")
class Pinned(rp.Scheme):
    """A user's scheme, with the kinds of option that ours lack."""

    shape: Shape = Shape()
    steps: tuple[int, ...] = dataclasses.field(default_factory=lambda: (1, 2))
    rate: float | str = "auto"


MODELS = {
    "xl": {"scheme": "xl", "memory_length": 2, "dropout": 0.2, "attention_dropout": 0.2},
    "shaw, post-norm": {"scheme": {"kind": "shaw", "left": 2, "right": 1}, "norm": "post", "activation": "gelu"},
    "t5, untied, remat": {"scheme": "t5", "tie_embeddings": False, "remat": True, "scan_layers": True},
    "alibi": {"scheme": {"kind": "alibi", "learned": True}, "num_layers": 1},
    "learned": {"scheme": {"kind": "learned", "max_length": 4}, "num_layers": 1},
}


def summary(x):
    """The shape, and a sum that moves if any element does."""
    return {"shape": list(x.shape), "sum": float(np.ravel(x) @ np.cos(np.arange(x.size)))}


def first_weights_and_logits(name):
    """A run's weights before its first step, by path, and their logits with dropout on."""
    sizes = {"vocab_size": 11, "d_model": 8, "num_heads": 2}
    config = RunConfig.from_settings({"model": sizes | MODELS[name], "train": {"seed": 7, "batch_size": 1}})
    state = initial_state(config, one_device())
    apply = jax.jit(rp.Transformer(config.model).apply, static_argnames="deterministic")
    rngs = {"dropout": jax.random.key(1)}
    logits, _ = apply({"params": state.params}, np.array([[1, 2, 3, 4]]), deterministic=False, rngs=rngs)
    arrays = jax.tree.leaves_with_path(jax.device_get(state.params) | {"logits": np.asarray(logits)})
    return {jax.tree_util.keystr(path, simple=True, separator="/"): summary(x) for path, x in arrays}


STUDIES = [
    [],
    ["study.schemes=[learned]", "study.seeds=[3]"],
    ["model.scheme=xl", "model.scheme.shared=[]", "model.scheme.sinusoid_dim=8", "model.scheme.clamp_len=5"],
    ["model.scheme=alibi", "model.scheme.slopes=[1, 0.5, 0.25, 0]"],
    ["model.scheme=rope", 'model.scheme.scaling={type="linear", factor=2}'],
    ["model.scheme=rope", 'model.scheme.scaling={type="yarn", factor=4, original_max_position_embeddings=64}'],
    ["model.scheme=pinned"],
    ["model.scheme=pinned", "model.scheme.shape.depth=2", "model.scheme.steps=[4]", "model.scheme.rate=2"],
    ["model.scheme=none", "data.source=task:copy", "data.task_length=5"],
]
# Each setting by itself, whether or not it affects the name.
CHANGES = """
model.vocab_size=300 model.num_layers=1 model.d_model=32 model.num_heads=2 model.head_dim=8 model.d_ff=16
model.memory_length=4 model.window=4 model.scale=1 model.norm=post model.activation=gelu model.tie_embeddings=false
model.dropout=0.1 model.attention_dropout=0.1 model.dtype=bfloat16 model.backend=reference model.remat=true
model.scan_layers=true data.encoding=latin-1 data.text_field=body data.task_length=3 train.steps=7 train.batch_size=2
train.segment_length=16 train.segments_per_step=2 train.seed=1 train.learning_rate=1 train.schedule=constant
train.schedule_steps=9 train.warmup=0 train.final_rate=0 train.beta1=0.5 train.beta2=0.5 train.weight_decay=0.1
train.clip_norm=none train.log_every=3 train.validate_every=3 train.validate_tokens=3 train.checkpoint_every=3
train.keep_checkpoints=5 train.tensorboard=true train.profile_steps=[1,2] eval.protocols=[sliding] eval.lengths=[8]
eval.split=train eval.max_tokens=none eval.problems=3 eval.batch_size=3 eval.stride=3 eval.segment_length=3
eval.model.window=3 mesh.data=2 mesh.fsdp=2 mesh.tensor=2
"""
STUDIES += [["model.scheme=none", change] for change in CHANGES.split()]


def run_names(assignments, corpus):
    """In a folder whose runs began under the first release's rules."""
    protocols = ["eval.protocols=[sliding]"] * ("eval.stride=3" in assignments)  # Or it is refused as idle.
    as_then = functools.partial(open_dataset, rules=legacy.SECOND_RULES)
    with mock.patch.object(earlier_studies, "open_dataset", as_then):
        plan = make_plan(parse.read(None, [f"data.source={corpus}", *assignments, *protocols]))
    return [run.run_name for run in plan.all_runs]


def defaults():
    return flatten(RunConfig().to_settings())


def flags():
    (commands,) = make_parser()._subparsers._group_actions
    return {
        f"{name} {flag}": action.default
        for name, command in commands.choices.items()
        for action in command._actions
        for flag in action.option_strings
    }


def signatures():
    """The arguments of each exported name and of its public methods, in order, with their defaults."""
    found = {}
    for name in rp.__all__:
        thing = getattr(rp, name)
        found[name] = _arguments(thing)
        for attribute, method in vars(thing).items() if inspect.isclass(thing) else ():
            if inspect.isfunction(method) and (attribute == "__call__" or not attribute.startswith("_")):
                found[f"{name}.{attribute}"] = _arguments(method)
    return found


def _arguments(function):
    if inspect.isclass(function) and issubclass(function, Exception):
        return {"positional": [], "keyword": []}
    found = {"positional": [], "keyword": []}
    for each in inspect.signature(function).parameters.values():
        if each.name not in ("parent", "name") and not each.name.startswith("_"):
            default = "" if each.default is each.empty else f"={each.default!r}"
            found["keyword" if each.kind is each.KEYWORD_ONLY else "positional"].append(each.name + default)
    return found

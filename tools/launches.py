"""Counts the work in a program: its FLOPs from the trace, and the bytes that each launch moves from the optimised HLO.

A launch is taken to read each operand once and to write each result once. Caches can only make that less.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from jax.extend import core

Kind = Literal["matmuls", "kernels", "the rest"]

# A launch belongs to the first part that its named scopes match.
PARTS = {
    "optimizer": r"/optimizer/",
    "loss": r"\bloss\b",
    "attention": r"jit\(attend\)",
    "norms": r"norm\b",
    "feed-forward": r"feed_forward",
    "projections": "/attention/",
    "other": r"",
}

_MOVE_NOTHING = {"parameter", "tuple", "get-tuple-element", "bitcast", "constant", "opt-barrier"}
_READ_A_PART = {"slice", "dynamic-slice", "gather"}
_WRITE_A_PART = {"dynamic-update-slice": 1, "scatter": 2}  # With the operand that is written.

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b([a-z]+(\d*)\w*)\[([\d,]*)\](\{.*?\})?")


class Launch(NamedTuple):
    """Describes one operation of the device. `scope` has the named scopes of the code that it came from.

    `bytes` counts every time that it runs.
    """

    name: str
    kind: Kind
    scope: str
    shape: str
    bytes: int

    @property
    def part(self) -> str:
        return next(part for part, pattern in PARTS.items() if re.search(pattern, self.scope))


@dataclasses.dataclass(frozen=True)
class _Instruction:
    name: str
    shape: str
    opcode: str
    arguments: str
    attributes: str

    @functools.cached_property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    @property
    def bytes(self) -> int:
        """Leaves out the array that cuBLAS is lent to work in, and those that a TPU keeps on its chip."""
        arrays = _ARRAY.findall(self.shape)[: 1 + ("_AUX" in self.attributes) if "cublas" in self.attributes else None]
        in_memory = [(int(bits or 8), sizes) for _, bits, sizes, layout in arrays if "S(" not in layout]
        return sum(bits * math.prod(int(n) for n in sizes.split(",") if n) // 8 for bits, sizes in in_memory)

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


_Computation = dict[str, _Instruction]


def launches(hlo: str) -> list[Launch]:
    """Lists the launches of a compiled program's text."""
    computations: dict[str, _Computation] = {}
    for line in hlo.splitlines():
        if found := _COMPUTATION.match(line):
            current = computations["" if found[1] else found[2]] = {}
        elif computations and (found := _INSTRUCTION.match(line)):
            current[found[1]] = _Instruction(*found.groups(default=""))
    return list(_launches(computations, "", times=1))


def _launches(computations: dict[str, _Computation], name: str, times: int) -> Iterator[Launch]:
    for each in computations[name].values():
        if each.opcode == "while":
            turns = _count_turns(each, computations[each.attribute(r"condition=%([\w.-]+)")])
            yield from _launches(computations, each.attribute(r"body=%([\w.-]+)"), times * turns)
        elif called := each.opcode != "fusion" and each.attribute(r"calls=%([\w.-]+)"):  # It runs asynchronously.
            yield from _launches(computations, called, times)
        elif each.opcode == "call":
            yield from _launches(computations, each.attribute(r"to_apply=%([\w.-]+)"), times)
        elif each.opcode == "conditional":  # Its costliest branch counts.
            branches = (list(_launches(computations, x, times)) for x in re.findall(r"%([\w.-]+)", each.attributes))
            yield from max(branches, key=lambda branch: sum(x.bytes for x in branch))
        elif each.opcode not in _MOVE_NOTHING and not each.opcode.endswith("-done"):
            inside = computations[each.attribute(r"calls=%([\w.-]+)")] if each.opcode == "fusion" else None
            moved = _bytes_of(computations[name], each) if inside is None else _bytes_of_a_fusion(inside, each)
            scopes = [x.attribute(r'op_name="(.*?)"') for x in (each, *reversed((inside or {}).values()))]
            shape = re.sub(r"\{.*?\}|/\*.*?\*/", "", each.shape)
            yield Launch(each.name, _kind(each, inside or {}), next(filter(None, scopes), ""), shape, times * moved)


def _count_turns(loop: _Instruction, condition: _Computation) -> int:
    """Where the compiler does not say, a scan's condition compares a count from 0 with its only constant."""
    if known := loop.attribute(r'known_trip_count":\{"n":"(\d+)'):
        return int(known)
    limits = [x.arguments for x in condition.values() if x.opcode == "constant" and x.shape.startswith("s32[]")]
    if len(limits) == 1:
        return int(limits[0])
    print(f"The length of the loop {loop.name} depends on the data, so it is counted once.")
    return 1


def _kind(launch: _Instruction, inside: _Computation) -> Kind:
    names = " ".join(x.attribute(r'custom_call_target="(.*?)"') or x.opcode for x in (launch, *inside.values()))
    if re.search(r"cublas|\bdot\b|convolution", names):
        return "matmuls"
    return "kernels" if re.search("triton|cudnn|tpu_custom_call", names) else "the rest"


def _bytes_of(computation: _Computation, launch: _Instruction) -> int:
    sizes = [computation[name].bytes for name in launch.operands]
    if launch.opcode in _WRITE_A_PART:
        return 2 * sizes[_WRITE_A_PART[launch.opcode]]
    if launch.opcode.endswith("-start"):  # Its result repeats its operands.
        return launch.bytes
    return launch.bytes + (launch.bytes if launch.opcode in _READ_A_PART else sum(sizes))


def _bytes_of_a_fusion(inside: _Computation, fusion: _Instruction) -> int:
    """An operand counts whole, unless the fusion only takes parts of it, or only updates a part in place."""

    def users(of: _Instruction) -> Iterator[tuple[_Instruction, bool]]:
        """Gives each user, and whether this is its first operand. A bitcast is looked through."""
        for each in inside.values():
            if of.name in each.operands:
                yield from users(each) if each.opcode == "bitcast" else [(each, each.operands[0] == of.name)]

    total = fusion.bytes
    for parameter in (each for each in inside.values() if each.opcode == "parameter"):
        found = list(users(parameter))
        if found and all(is_first and x.opcode in _READ_A_PART.union(_WRITE_A_PART) for x, is_first in found):
            read = sum(x.bytes for x, _ in found if x.opcode in _READ_A_PART)
            written = [inside[x.operands[_WRITE_A_PART[x.opcode]]].bytes for x, _ in found if x.opcode in _WRITE_A_PART]
            total += min(read, parameter.bytes) + sum(min(size - parameter.bytes, 0) for size in written)
        else:
            total += parameter.bytes
    return total


def matmul_flops(program: core.Jaxpr) -> int:
    """Counts the FLOPs of a traced program's matmuls over all its devices, leaving out those within kernels."""
    total = 0
    for equation in program.eqns:
        name, parameters = equation.primitive.name, equation.params
        if name == "dot_general":
            (summed, _), _ = parameters["dimension_numbers"]
            total += 2 * equation.outvars[0].aval.size * math.prod(equation.invars[0].aval.shape[i] for i in summed)
        elif name != "pallas_call":
            inner = [matmul_flops(each) for each in core.jaxprs_in_params(parameters)]
            times = parameters["length"] if name == "scan" else parameters["mesh"].size if name == "shard_map" else 1
            total += times * (max(inner) if name == "cond" else sum(inner))
    return total

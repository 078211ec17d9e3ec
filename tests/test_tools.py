"""The tools that count a step's work, and that measure a GPU."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from tests.helpers import ROOT
from tools.launches import launches, matmul_flops

# A loop as a TPU's compiler writes it, with no length given, and one array on the chip. Its matmul is a GPU's.
PROGRAM = """
%update (p0: f32[5,100], p1: f32[1,100], p2: s32[]) -> f32[5,100] {
  %p0 = f32[5,100]{1,0:T(8,128)} parameter(0)
  %p1 = f32[1,100]{1,0:T(1,128)} parameter(1)
  %p2 = s32[]{:T(128)S(6)} parameter(2)
  ROOT %new = f32[5,100]{1,0} dynamic-update-slice(%p0, %p1, %p2, %p2), metadata={op_name="step/loss/set"}
}

%row (p: f32[5,100], i: s32[]) -> bf16[1,100] {
  %p = f32[5,100]{1,0} parameter(0)
  %i = s32[]{:T(128)S(6)} parameter(1)
  %slice = f32[1,100]{1,0} dynamic-slice(%p, %i, %i), dynamic_slice_sizes={1,100}
  ROOT %narrow = bf16[1,100]{1,0} convert(%slice), metadata={op_name="step/final_norm/convert"}
}

%body (carry: (s32[], f32[5,100])) -> (s32[], f32[5,100]) {
  %carry = (s32[]{:T(128)S(6)}, /*index=1*/f32[5,100]{1,0}) parameter(0)
  %n = s32[]{:T(128)S(6)} get-tuple-element(%carry), index=0
  %all = f32[5,100]{1,0} get-tuple-element(%carry), index=1
  %x = bf16[1,100]{1,0} fusion(%all, %n), kind=kLoop, calls=%row
  %pair = (f32[1,100]{1,0}, s8[4096]{0}) custom-call(%x, %x), custom_call_target="__cublas$gemm"
  %y = f32[1,100]{1,0} get-tuple-element(%pair), index=0
  %next = f32[5,100]{1,0} fusion(%all, %y, %n), kind=kLoop, calls=%update
  ROOT %out = (s32[], f32[5,100]{1,0}) tuple(%n, %next)
}

%condition (c: (s32[], f32[5,100])) -> pred[] {
  %limit = s32[]{:T(128)} constant(5)
}

ENTRY %main (start: (s32[], f32[5,100])) -> (s32[], f32[5,100]) {
  %start = (s32[], f32[5,100]{1,0}) parameter(0)
  ROOT %loop = (s32[], f32[5,100]{1,0}) while(%start), condition=%condition, body=%body
}
"""


def test_a_launch_moves_only_the_parts_that_it_touches_each_time_that_it_runs():
    found = [(each.kind, each.part, each.bytes) for each in launches(PROGRAM)]
    assert found == [("the rest", "norms", 5 * 600), ("matmuls", "other", 5 * 800), ("the rest", "loss", 5 * 800)]


def test_a_real_program_has_the_bytes_and_flops_that_xla_counts_for_each_turn_of_its_loop():
    def turn(x, _):
        return jnp.tanh(x @ w), None

    x, w = jnp.ones((30, 70)), jnp.ones((70, 70))
    once = jax.jit(lambda x: turn(x, None)[0]).lower(x).compile().cost_analysis()
    traced = jax.jit(lambda x: jax.lax.scan(turn, x, length=9)[0]).trace(x)
    assert matmul_flops(traced.jaxpr.jaxpr) == 9 * once["flops"]
    moved = sum(each.bytes for each in launches(traced.lower().compile().as_text()))
    assert moved == pytest.approx(9 * once["bytes accessed"], rel=0.05)


@pytest.mark.jobs
def test_measure_gpu_saves_its_rows_and_goes_on_where_it_stopped(tmp_path):
    def measure(*stages):
        command = ["-m", "tools.measure_gpu", "--short", "--output", tmp_path / "found.json", "--stages", *stages]
        subprocess.run([sys.executable, *command], cwd=ROOT, check=True, capture_output=True)
        return json.loads((tmp_path / "found.json").read_text())["stages"]

    first, both = measure("attention"), measure("attention", "recipes", "decoding", "small_runs")
    assert both["attention"] == first["attention"] and len(first["attention"]["rows"]) == 7
    rows = {(row["measured"], row["backend"]): row for row in both["recipes"]["rows"]}
    assert rows["fineweb", "auto"]["tokens_per_second"] > 0 and "loss" in rows["enwik8", "profile"]["note"]
    assert "of the memory limit" in both["decoding"]["rows"][0]["note"] and "1 runs in" in both["small runs"]["summary"]

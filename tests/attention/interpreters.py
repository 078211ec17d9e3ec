"""The kernels at small tiles, interpreted on the CPU. Where JAX has a GPU, its kernels run on that."""

import dataclasses
import functools
import os
import threading

import jax
import numpy as np
import pytest

from relpos_jax.attention import dispatch
from relpos_jax.attention.tpu import backend as pallas

HAS_A_GPU = jax.default_backend() == "gpu"

# Triton reads this as the kernels are imported, which a test that only expects a refusal may be the first to do.
os.environ["TRITON_INTERPRET"] = "0" if HAS_A_GPU else "1"

_ONE_AT_A_TIME = threading.Lock()  # Triton's interpreter keeps its state in globals.
_PATCHED = {}  # In this launch, by module.


@dispatch.Unnamed
def tpu(operands, interpret=True):
    return pallas.attend(operands, tile=8, interpret=interpret)


@dispatch.Unnamed
def gpu(operands, tile=None):
    prepare_triton()
    from relpos_jax.attention.gpu import backend as triton

    if HAS_A_GPU:
        return triton.attend(operands, tile=16)  # The least that the tensor cores take.
    # Each tile takes Triton's interpreter some milliseconds, so the keys make at most four.
    tile = tile or max(8, 1 << ((operands.key_length - 1) // 4).bit_length())
    return triton.attend(operands, tile=tile, call=_call, capability=90)


def gpu_decoding(operands):
    prepare_triton()
    from relpos_jax.attention.gpu import decoding

    return decoding.attend(operands) if HAS_A_GPU else decoding.attend(operands, call=_call, capability=90)


class _Pointer:
    """As much of a PyTorch tensor as the interpreter asks for."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype.name

    def data_ptr(self):
        return self.array.ctypes.data


def _call(*arrays, out_shape, kernel, grid, plan, **_):
    def run(*arrays):
        results = [np.full(each.shape, np.nan, each.dtype) for each in out_shape]
        with _ONE_AT_A_TIME, np.errstate(over="ignore"):  # The peak of no keys overflows to -inf on its way to exp2.
            _PATCHED.clear()
            kernel[grid](*map(_Pointer, [*(np.array(x, order="C") for x in arrays), *results]), plan=plan)
        return results

    # Unlike the real call, a callback drops the devices over which its results vary.
    results = jax.pure_callback(run, out_shape, *arrays, vmap_method="sequential")
    varying = tuple(jax.typeof(arrays[2]).manual_axis_type.varying)
    return [x if jax.typeof(x).manual_axis_type.varying else jax.lax.pcast(x, varying, to="varying") for x in results]


@functools.cache
def prepare_triton():
    """Lets the interpreter run with no PyTorch, on NumPy 2.4, and with bfloat16, which it stores as integers."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    import triton.language as tl

    interpreter.GridExecutor._init_args_hst = lambda _, arguments, keywords: (arguments, keywords)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    patch_tensor, builder = interpreter._patch_lang_tensor, interpreter.InterpreterBuilder
    dot, cast = builder.create_dot, builder.cast_impl

    # Half of its time went on patching itself anew in each call, and on overflow checks that it then ignores.
    def patch_once(function, patch=interpreter._patch_lang):
        if function.__module__ not in _PATCHED:
            _PATCHED[function.__module__] = patch(function)
        return _PATCHED[function.__module__]

    interpreter._patch_lang = patch_once
    shared = interpreter.interpreter_builder
    shared.options = dataclasses.replace(shared.options, sanitize_overflow=False)

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def cast_to_nearest(self, x, dtype):
        if dtype.scalar == tl.bfloat16:
            return interpreter.TensorHandle(x.data.astype(jax.numpy.bfloat16).view(np.uint16), tl.bfloat16)
        return cast(self, x, dtype)

    def widened(x):
        wide = x.data.view(jax.numpy.bfloat16).astype(np.float32) if x.dtype.scalar == tl.bfloat16 else None
        return x if wide is None else interpreter.TensorHandle(wide, tl.float32)

    interpreter._patch_lang_tensor, builder.cast_impl = with_index, cast_to_nearest
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    builder.get_bf16 = lambda _, x: cast_to_nearest(
        None, interpreter.TensorHandle(np.float32([x]), tl.float32), tl.bfloat16
    )


TRITON = {"call": _call, "capability": 90}  # With these options, the backend is interpreted.

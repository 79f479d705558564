"""Stand-ins for `triton_launch.launch` that need neither a GPU nor jax-triton."""

import jax
import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from pallas_kernels import triton_launch
from pallas_kernels.indexer import scores_triton

TYPES = {"bfloat16": "bf16", "float32": "fp32", "float8_e4m3fn": "fp8e4nv", "int32": "i32", "uint8": "u8"}
NARROW = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}


def compiling(arch, compiled):
    """A launch that compiles the kernel for `arch` into the list `compiled`, and runs nothing."""

    def launch(kernel, *inputs, grid, out, num_warps, num_stages, **constants):
        arguments = [*inputs, *jax.tree.leaves(out)]
        types = ["i32" if isinstance(x, int) else f"*{TYPES[x.dtype.name]}" for x in arguments]
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(types) if name[0] == "*"}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        options = {"num_warps": num_warps, "num_stages": num_stages, "ptx_version": triton_launch.PTX_VERSION}
        compiled.append(triton.compile(source, GPUTarget("cuda", arch, 32), options))
        return jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), out)

    return launch


def interpreting(kernel, *inputs, grid, out, num_warps, num_stages, **constants):
    """A launch in Triton's interpreter, for use under `patch_interpreter`. Outputs start as junk."""
    shapes, tree = jax.tree.flatten(out)

    def run(*inputs):
        inputs, outputs = [np.array(x) for x in inputs], [np.full(x.shape, 12345, x.dtype) for x in shapes]
        arguments = [_pointer(x) if x.ndim else int(x) for x in inputs + outputs]
        library = interpreter._patch_lang(tl.sum.fn)
        try:
            with np.errstate(all="ignore"):
                interpreter.InterpretedFunction(kernel.fn)[grid](*arguments, **constants)
        finally:
            library.restore()
        return outputs

    return tree.unflatten(jax.pure_callback(run, shapes, *inputs))


def patch_interpreter(monkeypatch):
    """Let kernels that were decorated for the compiler be interpreted, and fill the interpreter's gaps."""
    builder, reduce = interpreter.InterpreterBuilder, interpreter.ReduceOps.apply_impl

    def call(function, *args, **kwargs):
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    # The interpreter multiplies the bits of bfloat16 as integers, truncates where a GPU rounds, and loses E4M3's NaN.
    def dot(_, a, b, c, *options):
        return interpreter.TensorHandle(np.float32(_values(a)) @ np.float32(_values(b)) + c.data, tl.float32)

    def cast(_, x, to, *rounding):
        bits = interpreter._get_np_dtype(to)
        return interpreter.TensorHandle(_values(x).astype(NARROW.get(to.scalar.name, bits)).view(bits), to.scalar)

    # It turns a scalar mask into integers.
    def splat(_, to, x):
        return interpreter.TensorHandle(np.full(to.shape, x.data.flat[0]), x.dtype.scalar)

    # It would also reduce one element at a time.
    def reduce_at_once(op, x):
        if op.combine_fn is scores_triton._max_or_nan:
            return op.to_tensor(x[0].handle.data.max(op.axis), x[0].dtype)
        return reduce(op, x)

    monkeypatch.setattr(triton.JITFunction, "__call__", call)
    monkeypatch.setattr(builder, "create_dot", dot)
    monkeypatch.setattr(builder, "create_splat", splat)
    monkeypatch.setattr(builder, "cast_impl", cast)
    monkeypatch.setattr(builder, "create_fp_to_fp", cast)
    monkeypatch.setattr(interpreter.ReduceOps, "apply_impl", reduce_at_once)


def _values(handle):
    return handle.data.view(NARROW.get(handle.dtype.scalar.name, handle.data.dtype))


def _pointer(x):
    kind = tl.str_to_ty(f"*{TYPES[x.dtype.name]}", None)
    return tl.tensor(interpreter.TensorHandle(np.array([x.ctypes.data], np.uint64), kind), kind)

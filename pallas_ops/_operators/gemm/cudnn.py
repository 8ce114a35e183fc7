"""Runs a product as a cuDNN graph, on XLA's stream and in XLA's memory."""

import functools
import threading
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.buffer_callback import buffer_callback

from pallas_ops._runtime import buffers, tuning
from pallas_ops._runtime import device as devices
from pallas_ops._runtime.failures import UnsupportedError
from pallas_ops.reference._gemm import Epilogue

from .product import Gemm

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_approx_tanh", "silu": "swish"}
_DTYPES = {"bfloat16": "BFLOAT16", "float16": "HALF", "float32": "FLOAT"}
_MOST_WORKSPACE = 2**26  # bytes


class _Matrix(NamedTuple):
    shape: tuple[int, int, int]
    transposed: bool = False
    dtype: str = "bfloat16"

    @property
    def strides(self) -> list[int]:
        _, rows, columns = self.shape
        return [rows * columns, *((1, rows) if self.transposed else (columns, 1))]


class _Problem(NamedTuple):
    operands: tuple[_Matrix, ...]  # a, b and the bias if there is one
    epilogue: Epilogue
    plan: int  # the index of the first execution plan to try, in cuDNN's ranking


class _BuiltGraph(NamedTuple):
    graph: Any
    tensors: list[Any]  # the operands, then the result
    plan: int
    workspace_bytes: int


@functools.cache
def why_not_loaded() -> str | None:
    """Says why cuDNN does not load, if so. That may show at import, or only at the first handle."""
    try:
        _handle(_TRACING)
    except (ImportError, OSError, RuntimeError) as error:
        return f"cuDNN does not load ({error}): pip install 'pallas-ops[cuda,cudnn]'"
    return None


def why_no_plan(
    batch: int, m: int, n: int, k: int, has_bias: bool, epilogue: Epilogue
) -> str | None:
    operands = _Matrix((batch, m, k)), _Matrix((batch, k, n)), _Matrix((1, 1, n), dtype="float32")
    if 0 in (batch, m, n, k):
        return None
    graph = _build(_Problem(operands[: 2 + has_bias], epilogue, 0), _TRACING)
    return graph if isinstance(graph, str) else None


def run(product: Gemm) -> Array:
    sides = product.a, product.b
    arrays = [each.stored for each in sides]
    operands = [_Matrix((len(each.stored), *each.sides), each.transposed) for each in sides]
    groups = product.result.shape[0]
    if product.bias is not None:
        arrays.append(product.bias.astype(jnp.float32))
        operands.append(_Matrix((len(product.bias), 1, product.bias.shape[1]), dtype="float32"))
        if max(len(each.stored) for each in sides) < groups:  # cuDNN sizes the result by a and b
            arrays[0] = jnp.broadcast_to(arrays[0], (groups, *arrays[0].shape[1:]))
            operands[0] = operands[0]._replace(shape=(groups, *product.a.sides))
    problem = _Problem(
        tuple(operands), product.epilogue, tuning.lookup(__package__, "cudnn")["plan"]
    )
    workspace = (
        _graph(problem, _TRACING).workspace_bytes if devices.local_gpu() else _MOST_WORKSPACE
    )

    # A callback's buffers cannot be bfloat16, so every array is bitcast to unsigned integers.
    bits = f"uint{8 * product.result.dtype.itemsize}"
    types = [
        jax.ShapeDtypeStruct(product.result.shape, bits),
        jax.ShapeDtypeStruct((max(workspace, 16),), jnp.uint8),
    ]
    result, _ = buffers.aligned(
        buffer_callback(functools.partial(_execute, problem), types),
        *(lax.bitcast_convert_type(each, f"uint{8 * each.itemsize}") for each in arrays),
    )
    return lax.bitcast_convert_type(result, product.result.dtype)


def _execute(problem: _Problem, context: Any, results: list[Any], *operands: Any) -> None:
    import cudnn

    _, device = results[0].__dlpack_device__()
    graph, (handle, lock) = _graph(problem, device), _handle(device)
    *addresses, workspace = (
        each.__cuda_array_interface__["data"][0] for each in (*operands, *results)
    )
    with lock:
        cudnn.set_stream(handle, context.stream)
        buffers = dict(zip(graph.tensors, addresses, strict=True))
        graph.graph.execute_plan_at_index(buffers, workspace, graph.plan, handle)


# A handle belongs to the device that is current when it is made. This key stands for the device
# while tracing, when it is unknown.
_TRACING = None


@functools.cache
def _handle(device: int | None) -> tuple[Any, threading.Lock]:
    import cudnn

    return cudnn.create_handle(), threading.Lock()


def _graph(problem: _Problem, device: int | None) -> _BuiltGraph:
    graph = _build(problem, device)
    if isinstance(graph, str):
        raise UnsupportedError(graph)
    return graph


@functools.lru_cache(maxsize=1024)
def _build(problem: _Problem, device: int | None) -> _BuiltGraph | str:
    """Returns the graph with one execution plan built, or the reason why cuDNN has none."""
    import cudnn

    def dtype(name: str) -> Any:
        return getattr(cudnn.data_type, _DTYPES[name])

    wide, (handle, lock) = dtype("float32"), _handle(device)
    graph = cudnn.pygraph(handle=handle, intermediate_data_type=wide, compute_data_type=wide)
    tensors = [
        graph.tensor(list(each.shape), each.strides, dtype(each.dtype), name=f"operand{i}")
        for i, each in enumerate(problem.operands)
    ]
    result = graph.matmul(*tensors[:2])
    if len(tensors) == 3:
        result = graph.add(result, tensors[2])
    if problem.epilogue.activation:
        result = getattr(graph, _ACTIVATIONS[problem.epilogue.activation])(result)
    (a_groups, m, _), (b_groups, _, n) = (each.shape for each in problem.operands[:2])
    layout = _Matrix((max(a_groups, b_groups), m, n))
    result.set_output(True).set_data_type(dtype(problem.epilogue.dtype.name))
    result.set_dim(list(layout.shape)).set_stride(layout.strides)

    declined, reason = (cudnn.cudnnGraphNotSupportedError, NotImplementedError), "none is listed"
    with lock:
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.check_support()
        except declined as error:
            return f"cuDNN has no plan for it: {str(error)[:200]}"
        plans = list(range(graph.get_execution_plan_count()))
        for plan in plans[problem.plan :] + plans[: problem.plan]:
            try:
                graph.build_plan_at_index(plan)
            except declined as error:
                reason = str(error)[:200]
                continue
            if (workspace := graph.get_workspace_size_plan_at_index(plan)) <= _MOST_WORKSPACE:
                return _BuiltGraph(graph, [*tensors, result], plan, workspace)
    return f"cuDNN has no plan for it: {reason}"

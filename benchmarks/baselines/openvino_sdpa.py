"""OpenVINO's SDPA on contiguous K and V. Unlike attnd's step, it does not append to a cache."""

from collections.abc import Iterator

import openvino as ov
import torch
from openvino import opset13 as ops
from timing import FLOAT_TYPES

from baselines.openvino_runtime import compile_model, copy_to_openvino, get_output_tensor, make_step
from baselines.problem import AttentionProblem, Variant


def generate_variants(problem: AttentionProblem) -> Iterator[Variant]:
    shape = problem.shape
    if shape.type not in FLOAT_TYPES or (shape.window and problem.query_len > 1):
        return
    q, k, v, visible = problem.make_dense_batch()
    group_size = shape.q_heads // shape.kv_heads
    is_square = problem.query_len == problem.kv_len and not problem.prefix_len
    if is_square:
        tensors = [q, k.repeat_interleave(group_size, 1), v.repeat_interleave(group_size, 1)]
    else:
        # Fold each GQA group's query heads into the token axis, so that K and V are read once.
        tensors = [q.view(len(q), shape.kv_heads, -1, shape.dim), k, v]
        if not visible.all():
            tensors.append(visible.repeat(group_size, 1).to(q.dtype).log()[None, None])
    openvino_tensors = [copy_to_openvino(tensor) for tensor in tensors]
    inputs = [ops.parameter(list(tensor.shape), tensor.element_type) for tensor in openvino_tensors]
    attention = ops.scaled_dot_product_attention(*inputs, causal=is_square)
    request = compile_model(ov.Model([attention], inputs), problem, {}).create_infer_request()
    request.set_input_tensors(dict(enumerate(openvino_tensors)))

    def get_output(_: object) -> torch.Tensor:
        return get_output_tensor(request, problem).reshape(*q.shape[:3], -1).transpose(1, 2)

    yield Variant(
        "SDPA, causal" if is_square else "SDPA, heads as rows", make_step(request), get_output
    )

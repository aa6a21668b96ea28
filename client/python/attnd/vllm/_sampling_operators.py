"""PyTorch versions of the compiled operators with which vLLM's CPU runner samples tokens.

`logits` is `[rows, vocabulary]`, and `positions` has the position of each row's last token.
`requests` maps each row to an index in the other tensors, which are the runner's per-request state.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def sample_tokens(
    logits: torch.Tensor,
    requests: torch.Tensor,
    temperatures: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    should_apply_temperature: bool,
    *_gumbel_options: bool,
) -> torch.Tensor:
    """Samples by inverse transform, which needs one random number for each row.

    That number depends only on the request's seed and position, and not on the rest of the batch.
    """
    # NumPy's argmax is vectorized, and PyTorch's is not.
    token_ids = torch.from_numpy(logits.float().numpy().argmax(axis=-1))
    for row in temperatures[requests].nonzero().flatten().tolist():
        request = requests[row]
        scores = logits[row].double()
        if should_apply_temperature:
            scores = scores / temperatures[request]
        cumulative = scores.softmax(dim=-1).cumsum(dim=-1)
        generator = np.random.default_rng([int(seeds[request]) % 2**64, int(positions[row])])
        threshold = generator.random() * cumulative[-1]
        # Counting also gives a valid token if the scores are NaN.
        token_ids[row] = (cumulative <= threshold).sum()
    return token_ids


def apply_token_constraints(
    logits: torch.Tensor,
    requests: torch.Tensor,
    positions: torch.Tensor,
    allowed_counts: torch.Tensor,
    allowed_ids: torch.Tensor,
    bias_counts: torch.Tensor,
    bias_ids: torch.Tensor,
    biases: torch.Tensor,
    min_lengths: torch.Tensor,
    stop_counts: torch.Tensor,
    has_grammar: torch.Tensor,
    stop_ids: torch.Tensor,
    _any_has_grammar: bool,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens` to `logits` in place."""
    for scores, request, position in zip(
        logits, requests.tolist(), positions.tolist(), strict=True
    ):
        if count := int(allowed_counts[request]):
            token_ids = allowed_ids[request, :count]
            allowed_scores = scores[token_ids]
            scores.fill_(-math.inf)
            scores[token_ids] = allowed_scores
        if count := int(bias_counts[request]):
            scores[bias_ids[request, :count]] += biases[request, :count]
        if (count := int(stop_counts[request])) and position + 1 < min_lengths[request]:
            token_ids = stop_ids[request, :count]
            stop_scores = scores[token_ids]
            scores[token_ids] = -math.inf
            # A grammar that has ended allows only stop tokens, and overrides `min_tokens`.
            if has_grammar[request] and scores.max() == -math.inf:
                scores[token_ids] = stop_scores


# The keys are the names of the functions in vllm._cpu_ops.
OPERATORS: dict[str, Callable[..., Any]] = {
    "gumbel_sample_cpu": sample_tokens,
    "apply_logit_bias_cpu": apply_token_constraints,
}

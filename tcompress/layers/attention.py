"""nn.MultiheadAttention with projections that are really called, so that they can be replaced."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .geometry import Geometry
from .stock import kernel_of, stock_layer

_INPUT_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class Attention(nn.Module):
    # Transformer layers read these to decide against their fused path, which needs packed weights.
    in_proj_weight = in_proj_bias = None
    _qkv_same_embed_dim = False

    q_proj: Any
    k_proj: Any
    v_proj: Any

    @torch.no_grad()
    def __init__(self, packed: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.num_heads, self.head_dim = packed.embed_dim, packed.num_heads, packed.head_dim
        self.kdim, self.vdim, self.dropout = packed.kdim, packed.vdim, packed.dropout
        self.batch_first, self.add_zero_attn = packed.batch_first, packed.add_zero_attn
        self.bias_k, self.bias_v = packed.bias_k, packed.bias_v
        for name, (weight, bias) in zip(_INPUT_PROJECTIONS, _unpacked(packed), strict=True):
            layer: Any = stock_layer(Geometry("linear", weight.shape[1], len(weight)), bias is not None, weight)
            if bias is not None:
                layer.bias.copy_(bias)
            self.add_module(name, layer.requires_grad_(next(packed.parameters()).requires_grad))
        self.out_proj: Any = packed.out_proj
        self.train(packed.training)

    @torch.no_grad()
    def to_dense(self) -> nn.MultiheadAttention:
        """Packed again; the projections must be dense."""
        like, biased = self.out_proj.weight, any(layer.bias is not None for layer in self.children())
        packed = nn.MultiheadAttention(
            self.embed_dim, self.num_heads, self.dropout, biased, False, self.add_zero_attn,
            self.kdim, self.vdim, self.batch_first, device="meta", dtype=like.dtype,
        ).to_empty(device=like.device)  # fmt: skip
        packed.bias_k, packed.bias_v = self.bias_k, self.bias_v
        targets = [*_unpacked(packed), (packed.out_proj.weight, packed.out_proj.bias)]
        for layer, (weight, bias) in zip(self.children(), targets, strict=True):
            weight.copy_(kernel_of(layer)[0])
            if bias is not None:
                bias.copy_(0 if layer.bias is None else layer.bias)  # type: ignore[arg-type]
        return packed

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        batched = query.ndim == 3
        projected = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        q, k, v = (x[None] if not batched else x if self.batch_first else x.transpose(0, 1) for x in projected)
        mask = self._mask(attn_mask, key_padding_mask, q)
        length = k.shape[1]
        if self.bias_k is not None and self.bias_v is not None:
            k = torch.cat([k, self.bias_k.expand(k.shape[0], 1, -1)], 1)
            v = torch.cat([v, self.bias_v.expand(v.shape[0], 1, -1)], 1)
        if self.add_zero_attn:
            k, v = functional.pad(k, (0, 0, 0, 1)), functional.pad(v, (0, 0, 0, 1))
        if mask is not None:
            mask = functional.pad(mask, (0, k.shape[1] - length))
        q, k, v = (x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v))
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q @ k.mT / math.sqrt(self.head_dim)
            weights = functional.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal and mask is None)
        output = self.out_proj(mixed.transpose(1, 2).flatten(2))
        return output[0] if not batched else output if self.batch_first else output.transpose(0, 1), weights

    def _mask(self, pairs: Tensor | None, padding: Tensor | None, like: Tensor) -> Tensor | None:
        """One additive mask that broadcasts to (batch, heads, queries, keys)."""
        masks = []
        if pairs is not None:
            masks.append(pairs.unflatten(0, (-1, self.num_heads)) if pairs.ndim == 3 else pairs)
        if padding is not None:
            masks.append(padding.reshape(-1, 1, 1, padding.shape[-1]))
        masks = [(m if m.is_floating_point() else torch.where(m, -math.inf, 0.0)).to(like.dtype) for m in masks]
        return sum(masks[1:], masks[0]) if masks else None


def _unpacked(packed: Any) -> list[tuple[Tensor, Tensor | None]]:
    """Views of the query, key and value weights and biases."""
    separate = packed.q_proj_weight, packed.k_proj_weight, packed.v_proj_weight
    weights = separate if packed.in_proj_weight is None else packed.in_proj_weight.chunk(3)
    biases = [None] * 3 if packed.in_proj_bias is None else packed.in_proj_bias.chunk(3)
    return list(zip(weights, biases, strict=True))

"""Dense, causal and video sparse attention on any mesh, in memory that grows linearly with the tokens."""

from jaxvideo.attention.backends import check_kernel_name
from jaxvideo.attention.causal import Cache, CausalPattern, View, Visibility, block_attention
from jaxvideo.attention.choice import chosen_kernels
from jaxvideo.attention.operators import cross_attention, dense_attention, self_attention, video_sparse_attention
from jaxvideo.attention.patterns import Pattern, dense_pattern, sparse_pattern
from jaxvideo.attention.policy import kernel_policy
from jaxvideo.attention.remat import SAVE_ATTENTION
from jaxvideo.attention.reports import KernelCheck, check_kernels, describe_backend, kernel_table

__all__ = [
    "SAVE_ATTENTION",
    "Cache",
    "CausalPattern",
    "KernelCheck",
    "Pattern",
    "View",
    "Visibility",
    "block_attention",
    "check_kernel_name",
    "check_kernels",
    "chosen_kernels",
    "cross_attention",
    "dense_attention",
    "dense_pattern",
    "describe_backend",
    "kernel_policy",
    "kernel_table",
    "self_attention",
    "sparse_pattern",
    "video_sparse_attention",
]

"""The shares of a data sheet's peak that kernels are taken to reach. docs/planning.md says where each comes from."""

GEMM_EFFICIENCY, FP8_EFFICIENCY, ATTENTION_EFFICIENCY, KDA_EFFICIENCY = 0.65, 0.5, 0.5, 0.032
KDA_BACKWARD = 3.7
"""Its time over forward's."""

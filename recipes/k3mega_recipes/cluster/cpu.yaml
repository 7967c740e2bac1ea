# Ranks on one laptop, a core each. Memory is predicted well, and time only roughly.
device: cpu
memory_gib: 8
gpus_per_node: 64
bf16_tflops: 0.1
fp8_tflops: 0.1
memory_gb_per_s: 10
nvlink_gb_per_s: 1
infiniband_gb_per_s: 0.1

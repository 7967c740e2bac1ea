# SwiGLU in place of SiTU-GLU: neither branch is capped.
model:
  activation: {gate_cap: null, up_cap: null}

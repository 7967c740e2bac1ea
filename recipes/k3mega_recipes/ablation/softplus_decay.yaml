# Kimi Linear's unbounded decay in KDA.
model:
  kda: {gate_lower_bound: null}

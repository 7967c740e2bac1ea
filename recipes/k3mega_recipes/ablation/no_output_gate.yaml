# MLA without its output gate. KDA keeps its own.
model:
  mla: {output_gate: false}

# Nothing evens out the experts' load.
model:
  moe: {balancing: none}

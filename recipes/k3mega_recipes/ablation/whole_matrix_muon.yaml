# Muon orthogonalises query, key and value projections whole, not a head at a time.
optim:
  per_head: false

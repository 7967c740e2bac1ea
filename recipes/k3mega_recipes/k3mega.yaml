# Later entries win: the defaults in k3mega.config.schema, the groups, the recipe.
defaults:
  - k3mega_defaults
  - model: tiny
  - optim: muon
  - curriculum: constant
  - cluster: h100
  - recipe@_global_: tiny
  - _self_

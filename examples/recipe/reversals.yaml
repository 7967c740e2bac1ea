# All three examples in one run: k3mega train --config-dir examples recipe=reversals
defaults:
  - tiny
  - _self_

name: reversals
curriculum:
  tokens: 409600
data:
  tokenizer: bytes
source:
  _target_: reversals.Reversals
  letters: 3
objective:
  _target_: z_loss.ZLoss
callbacks:
  board:
    _target_: tensorboard_callback.TensorBoard

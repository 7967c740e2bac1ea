# Attention logits may grow without limit.
optim:
  qk_clip: null

# AdamW alone.
name: adamw
qk_clip: null

"""The gated delta rule at the heart of Kimi Delta Attention."""

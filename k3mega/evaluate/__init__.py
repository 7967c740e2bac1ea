"""Every kind of scoring: held-out loss, retrieval, logits, and the report of them."""

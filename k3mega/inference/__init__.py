"""Using a model without training it: logits, losses, retrieval, generation and export."""

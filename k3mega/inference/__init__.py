"""Running a model without training it: logits and validation loss."""

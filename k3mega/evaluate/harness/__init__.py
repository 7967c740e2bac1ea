"""Benchmarks of lm-evaluation-harness, on the training model. It builds the requests and works out the scores."""

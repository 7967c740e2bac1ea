"""Decoding on the hybrid cache, with the training model on its own ranks.

engine       the first rank's requests, spread over replicas by `placement`
scheduler    which tokens a replica computes next
blocks       who holds which block of the cache, and `prefix_cache` what stays after a request
runner       one pass, through the pipeline, the head and `sampling`
"""

"""The choice of each token's experts, with the counts that balancing needs."""

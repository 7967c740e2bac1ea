"""K3's operations. Each has a plain `reference` beside its fast versions."""

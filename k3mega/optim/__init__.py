"""Per-head Muon, QK-clip, AdamW and learning-rate schedules."""

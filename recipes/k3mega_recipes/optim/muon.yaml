# Per-head Muon with QK-clip for matrices, and AdamW for the rest, as in the K3 report.
name: muon

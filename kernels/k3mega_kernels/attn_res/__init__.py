"""The Attention Residuals mix, with the RMSNorm that follows it."""

"""KDA's causal depthwise convolution with SiLU."""

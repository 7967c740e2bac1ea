# Nodes of eight H100 SXM, each GPU with its own 400 Gb/s InfiniBand port. These are the schema's defaults.
device: gpu

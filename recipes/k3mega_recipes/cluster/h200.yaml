# The same nodes with H200 SXM: an H100's arithmetic, with more and faster memory.
memory_gib: 140.4
memory_gb_per_s: 4800

# Eight H200 SXM 141 GB in a node: the H100's arithmetic, with more and faster memory.
extends: h100
memory_gib: 139.7
memory_gb_per_s: 4800

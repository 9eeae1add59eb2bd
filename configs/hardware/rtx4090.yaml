# A workstation with one GeForce RTX 4090, 24 GB. The bf16 rate is that with fp32 sums. More cards would talk over PCIe.
extends: a100
compute_capability: 8.9
memory_gib: 23.5
bf16_tflops: 165
fp32_tflops: 82.6
memory_gb_per_s: 1008
devices_per_node: 1
host_memory_gib: 64
node_link_gb_per_s: 16
network_gb_per_s: 1.25
host_link_gb_per_s: 25

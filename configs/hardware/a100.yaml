# Eight A100 SXM 80 GB in a node, with NVSwitch and 200 Gb/s of network for each. Links count one direction.
device: cuda
compute_capability: 8.0
memory_gib: 79.2
bf16_tflops: 312
fp32_tflops: 19.5
memory_gb_per_s: 2039
devices_per_node: 8
host_memory_gib: 1000
node_link_gb_per_s: 300
network_gb_per_s: 25
host_link_gb_per_s: 16  # two GPUs share a PCIe switch
matmul_efficiency: 0.75
attention_efficiency: 0.6
link_efficiency: 0.75

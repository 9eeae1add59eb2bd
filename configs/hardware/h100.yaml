# Eight H100 SXM 80 GB in a node, with NVSwitch and 400 Gb/s of network for each. Links count one direction.
device: cuda
memory_gib: 79.2
bf16_tflops: 989
fp8_tflops: 1979
fp32_tflops: 67
memory_gb_per_s: 3350
devices_per_node: 8
host_memory_gib: 2000
node_link_gb_per_s: 450
network_gb_per_s: 50
host_link_gb_per_s: 32  # two GPUs share a PCIe switch
matmul_efficiency: 0.65
attention_efficiency: 0.35
link_efficiency: 0.75

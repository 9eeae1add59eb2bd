# Eight H100 SXM 80 GB in a node, with NVSwitch and 400 Gb/s of network for each. Links count one direction.
device: cuda
compute_capability: 9.0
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
# The rates below are assumed, and none was measured. The ledger takes them from here too.
matmul_efficiency: 0.707786  # 700 TFLOP/s
fp8_efficiency: 0.656897  # 1,300
attention_efficiency: 0.460061  # 455 up to 8K, by FlashAttention 3 or 4 or by cuDNN
long_attention_efficiency: 0.505561  # 500 from 128K
flash2_efficiency: 0.273003  # 270 up to 8K: FlashAttention 2 has no code for Hopper
memory_efficiency: 0.835821  # 2,800 GB/s
link_efficiency: 0.75
node_link_efficiency: 0.733333  # 330 GB/s

# Ranks on this machine's CPU, one core each. Its memory, and whether it computes bf16, are read from the machine.
device: cpu
fp32_tflops: 0.1
memory_gb_per_s: 15
devices_per_node: 128
node_link_gb_per_s: 1.5
network_gb_per_s: 1.5
host_link_gb_per_s: 5
matmul_efficiency: 0.8
attention_efficiency: 0.6
link_efficiency: 0.75

# NVIDIA's figures, without sparsity. A user's own file holds one such entry, without its name.
#   memory      as nvidia-smi reports it, which is more than the gigabytes on its label
#   tflops      peak rate of matrix products, by format; a format that the GPU lacks is left out
#   capability  its compute capability, which says what 8-bit and 4-bit modes it has
#   bandwidth   of its memory, in GB/s
#   link        to another GPU of its node, in GB/s each way
#   network     its share of its node's network, in GB/s each way
#   host        to the host's memory, in GB/s each way
#   like        the family whose fitted efficiencies it takes; without one, their mean
# link, network and host are those of a usual server (HGX boards; PCIe and 100 Gb Ethernet for the last two).
a100-40gb:
  source: NVIDIA A100 data sheet, SXM
  capability: 8.0
  memory: 40960MiB
  tflops: {fp32: 19.5, tf32: 156, bf16: 312, fp16: 312}
  bandwidth: 1555
  link: 300
  network: 25
  host: 32
  like: ampere
a100-80gb:
  source: NVIDIA A100 data sheet, SXM
  capability: 8.0
  memory: 81920MiB
  tflops: {fp32: 19.5, tf32: 156, bf16: 312, fp16: 312}
  bandwidth: 2039
  link: 300
  network: 25
  host: 32
  like: ampere
h100:
  source: NVIDIA H100 data sheet, SXM
  capability: 9.0
  memory: 81559MiB
  tflops: {fp32: 67, tf32: 495, bf16: 989, fp16: 989}
  bandwidth: 3350
  link: 450
  network: 50
  host: 64
  like: hopper
h200:
  source: NVIDIA H200 data sheet, SXM
  capability: 9.0
  memory: 143771MiB
  tflops: {fp32: 67, tf32: 495, bf16: 989, fp16: 989}
  bandwidth: 4800
  link: 450
  network: 50
  host: 64
  like: hopper
b200:
  source: NVIDIA Blackwell data sheet, HGX B200
  capability: 10.0
  memory: 183359MiB
  tflops: {fp32: 75, tf32: 1125, bf16: 2250, fp16: 2250}
  bandwidth: 7700
  link: 900
  network: 50
  host: 64
  like: hopper
l40s:
  source: NVIDIA L40S data sheet
  capability: 8.9
  memory: 46068MiB
  tflops: {fp32: 91.6, tf32: 183, bf16: 362, fp16: 362}
  bandwidth: 864
  link: 32
  network: 1.6
  host: 32
rtx4090:
  source: NVIDIA Ada architecture white paper, with sums in fp32
  capability: 8.9
  memory: 24564MiB
  tflops: {fp32: 82.6, tf32: 82.6, bf16: 165.2, fp16: 165.2}
  bandwidth: 1008
  link: 16  # it has no peer-to-peer transfers, so each byte crosses PCIe twice
  network: 1.6
  host: 32

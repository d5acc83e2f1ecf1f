# A full ImageNet recipe: ResNet-50 at a third of its MACs, in two stages. It needs at least one GPU.
#   torchrun --nproc-per-node 4 -m tcompress run configs/imagenet-gpu.yaml
model: resnet50
data: data/imagenet  # holds train/ and val/, each with one folder per WordNet id
workers: 12
stages:  # each budget is relative to the stage before: 2 × 1.5 = 3
  - compress: {macs: 2x, effort: high}
    finetune: {epochs: 2, batch_size: 256, lr: 0.002}
  - compress: {macs: 1.5x, effort: high}
    finetune: {epochs: 15, batch_size: 256, lr: 0.004, compile: true}
export: onnx
output: results/imagenet-gpu

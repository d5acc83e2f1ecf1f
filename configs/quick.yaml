# ResNet-18 at half its MACs, in under a minute and with no data set. It downloads the weights (47 MB).
#   tcompress run configs/quick.yaml
model: resnet18
compress:
  method: auto  # the best format for each layer
  macs: 2x
output: results/quick

# ResNet-18 as CP chains: 1×1, k×1 and 1×k depthwise, 1×1.
#   tcompress run configs/resnet18-cp.yaml --data IMAGES --eval-data LABELLED_IMAGES
model: resnet18
data: data/imagenet  # a few hundred images are enough, and they need no labels
compress:
  method: cp
  macs: 2x
output: results/resnet18-cp

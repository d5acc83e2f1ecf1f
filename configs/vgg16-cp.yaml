# VGG-16 as CP chains: 1×1, k×1 and 1×k depthwise, 1×1.
#   tcompress run configs/vgg16-cp.yaml --data IMAGES --eval-data LABELLED_IMAGES
model: vgg16
data: data/imagenet  # a few hundred images are enough, and they need no labels
compress:
  method: cp
  macs: 3x
  params: 6x  # most parameters are in the Linear layers, so both budgets are needed
output: results/vgg16-cp

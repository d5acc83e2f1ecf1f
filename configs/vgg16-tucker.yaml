# VGG-16 as Tucker bottlenecks: 1×1, k×k, 1×1.
#   tcompress run configs/vgg16-tucker.yaml --data IMAGES --eval-data LABELLED_IMAGES
model: vgg16
data: data/imagenet  # a few hundred images are enough, and they need no labels
compress:
  method: tucker
  macs: 3x
  params: 6x  # most parameters are in the Linear layers, so both budgets are needed
output: results/vgg16-tucker

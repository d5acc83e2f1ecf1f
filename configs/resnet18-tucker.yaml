# ResNet-18 as Tucker bottlenecks: 1×1, k×k, 1×1.
#   tcompress run configs/resnet18-tucker.yaml --data IMAGES --eval-data LABELLED_IMAGES
model: resnet18
data: data/imagenet  # a few hundred images are enough, and they need no labels
compress:
  method: tucker
  macs: 2x
output: results/resnet18-tucker

# ResNet-18 as tensor trains: 1×1, k×1, 1×k, 1×1.
#   tcompress run configs/resnet18-tt.yaml --data IMAGES --eval-data LABELLED_IMAGES
model: resnet18
data: data/imagenet  # a few hundred images are enough, and they need no labels
compress:
  method: tt
  macs: 2x
output: results/resnet18-tt

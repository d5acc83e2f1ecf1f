# ResNet-20 on CIFAR-10 at 3.6 times fewer MACs.
#   tcompress run configs/cifar10-resnet20.yaml --weights CHECKPOINT [--data FOLDER]
model: resnet20
weights: data/resnet20.pt
data: cifar10  # downloaded on first use; a folder with train/ and test/ works too
adapt:  # first tune the dense model, so that the comparison is fair if the checkpoint saw other copies of the images
  epochs: 3
compress:
  macs: 3.6x
finetune:
  epochs: 10
output: results/cifar10-resnet20

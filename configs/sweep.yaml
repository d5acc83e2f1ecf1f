# Nine runs that share one calibration and end in one table and plot. Finished runs are skipped.
#   tcompress run configs/sweep.yaml --data IMAGES --eval-data LABELLED_IMAGES
model: resnet18
data: data/imagenet
compress:
  method: [auto, tucker, tt]
  macs: [2x, 3x, 4x]
output: results/sweep

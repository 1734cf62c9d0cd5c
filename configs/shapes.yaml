# Tells shapes apart, from a folder with a subfolder of images for each. shapes/generate.py drew them.
#   tenon train configs/shapes.yaml
#   tenon run configs/shapes.yaml -i configs/shapes/images
model: shapes.onnxtxt
data:
  train: shapes/images
  validation: 0.25
  arrays:
    image: {type: image, column: file, size: [32, 32], mean: 0.3, std: 0.3, augment: {flip: true, crop: 0.7}}
    label: {type: classes, column: class}
  batch_size: 15
train:
  loss: {type: cross_entropy, output: logits, target: label}
  optimizer: {type: adam, lr: 5.0e-3}
  steps: 90
  validate_every: 30
  init:
    "*_w": {type: xavier}
    head_b: {type: constant}
  metrics: [accuracy]

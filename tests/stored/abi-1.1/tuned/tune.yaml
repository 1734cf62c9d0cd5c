model: model.onnx
data:
  train: table.csv
  arrays: {x: {type: numbers, columns: [a, b], standardize: true}, label: {type: classes, column: kind}}
  batch_size: 3
train:
  loss: {type: cross_entropy, output: y, target: label}
  head: {output: y, classes: 3}
  lora: {weights: [up], rank: 2, alpha: 4}
  optimizer: {type: adamw, lr: 0.1}
  steps: 3
output: out

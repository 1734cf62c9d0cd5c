model: model.onnx
data: {train: train.npz, batch_size: 2}
train:
  loss: {type: nll, output: y, target: label}
  optimizer: {type: adamw, lr: 0.01}
  steps: 3
output: out

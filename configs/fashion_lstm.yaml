# Fashion-MNIST, as Debian's package dataset-fashion-mnist installs it.
model: fashion_lstm.onnxtxt
seed: 1
data:
  train:
    image: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
    label: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
  validation:
    image: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
    label: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz
  batch_size: 64
train:
  loss: {type: cross_entropy, output: logits, target: label}
  optimizer: {type: adam, lr: 5.0e-3}
  schedule: {type: cosine, warmup_steps: 100}
  epochs: 2
  clip_grad_norm: 1.0
  init:
    "lstm_*": {type: uniform, low: -0.09, high: 0.09}
    "head_*": {type: uniform, low: -0.09, high: 0.09}
  metrics: [accuracy]

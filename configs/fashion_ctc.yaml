# A CTC reader of Fashion-MNIST strips. Each validation decodes by beam search and reports the label error rate.
model: fashion_ctc.onnxtxt
seed: 1
data:
  train:
    image: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
    label: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
  validation:
    image: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
    label: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz
  batch_size: 64 # 16 strips, which each epoch deals afresh
train:
  loss:
    type: ctc
    output: logits
    target: transcript
    input_lengths: frame_counts
    target_lengths: label_counts
    blank: 10
  optimizer: {type: adam, lr: 1.0e-2}
  schedule: {type: cosine, warmup_steps: 100}
  epochs: 3
  clip_grad_norm: 1.0
  init:
    "lstm_*": {type: uniform, low: -0.1, high: 0.1}
    "head_*": {type: uniform, low: -0.07, high: 0.07}
  metrics: [label_error_rate]

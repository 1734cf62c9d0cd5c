# A graph network finds the communities of 600 nodes from 80 labelled ones. communities/generate.py made the graph.
model: graph_gcn.onnxtxt
data: # with no batch size, each step sees the whole graph; the label -100 hides a node from the loss
  train: communities/train.npz
  validation: communities/validation.npz
train:
  loss: {type: cross_entropy, output: logits, target: label}
  optimizer: {type: adam, lr: 1.0e-2, weight_decay: 5.0e-4}
  steps: 100
  validate_every: 25
  init:
    "*_w": {type: xavier}
  metrics: [accuracy]

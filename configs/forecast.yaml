# Forecasts a day's use of power from the week before. forecast/generate.py made the table.
#   tenon train configs/forecast.yaml
#   tenon run configs/forecast.yaml -i configs/forecast/load.csv -o forecasts.csv
model: forecast.onnxtxt
data:
  train: forecast/load.csv
  validation: 0.2 # the last two weeks
  arrays:
    week: {type: numbers, columns: [load, temperature], window: 168, standardize: true}
    day: {type: numbers, columns: [load], window: 24, offset: 168, standardize: true}
  batch_size: 32
train:
  loss: {type: mse, output: next_day, target: day}
  optimizer: {type: adam, lr: 1.0e-3, weight_decay: 1.0e-2}
  schedule: {type: plateau, patience: 1, factor: 0.3}
  epochs: 15
  init:
    weight: {type: constant}
    bias: {type: constant}

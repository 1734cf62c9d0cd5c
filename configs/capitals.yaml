# LoRA teaches a tiny language model, which can only state facts, to answer questions. capitals/generate.py made both.
#   tenon train configs/capitals.yaml
#   tenon generate configs/capitals --adapter runs/capitals/adapter --prompt "What is the capital of Peru?"
# For a model from the hub, change `model` and `tokenizer`, and end the answers with its own stop token.
model: capitals/model.onnx
data:
  train: capitals/questions.jsonl
  arrays:
    input_ids: {type: tokens, prompt_column: question, column: answer, tokenizer: capitals/tokenizer.json, mask: attention_mask}
  batch_size: 10
train:
  loss: {type: next_token, output: logits, target: input_ids, mask: attention_mask}
  lora: {weights: ["*q_proj*", "*v_proj*", "*down_proj*"], rank: 8, alpha: 16}
  optimizer: {type: adamw, lr: 1.0e-2}
  schedule: cosine
  clip_grad_norm: 1.0
  epochs: 60

# `make demo`: teach a small model to send a bike shop's messages to the right desk.
model: hf://HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/bike_shop.csv
prompt_column: message
response_column: desk
eval_fraction: 0.2
learning_rate: 1e-3
max_steps: 60
eval_steps: 15
generate_samples: 60

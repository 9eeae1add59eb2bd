extends: tiny
model:
  model_type: conv_hybrid
  conv_taps: 3
loss:
  focal: {gamma: 2}

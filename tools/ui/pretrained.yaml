# The page begins with this config for a Hugging Face model, and adds model.hf.
model:
  init: pretrained

# Scores the model every 100 steps, keeps the best checkpoint, and stops once five in a row are no better.
# Stack it on a recipe: --config sd15-lora --config validation
validation:
  every: 100
  patience: 5
